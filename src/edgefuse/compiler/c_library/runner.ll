; The C API on a processor. It performs the instructions that script.py describes, and shares each
; kernel's tasks among the instance's own pool of native/walker.ll.

%worker = type {ptr, i64, i64}  ; what @worker takes, and its pthread_t
%instance = type {
  [$pool_words x i64],     ; the pool, which starts on a cache line
  i64,                     ; threads that work, the caller's included
  [$threads x %worker],
  [$registers x i64]
}

declare ptr @aligned_alloc(i64, i64)
declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i1024 @llvm.ctpop.i1024(i1024)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

define internal ptr @register(ptr %self, i64 %n) {
  %at = getelementptr %instance, ptr %self, i64 0, i32 3, i64 %n
  ret ptr %at
}

define internal i64 @value(ptr %self, i64 %n) {
  %at = getelementptr %instance, ptr %self, i64 0, i32 3, i64 %n
  %value = load i64, ptr %at
  ret i64 %value
}

; The sum of the registers that two words name.
define internal i64 @sum(ptr %self, ptr %words) {
  %a = load i64, ptr %words
  %b.at = getelementptr i64, ptr %words, i64 1
  %b = load i64, ptr %b.at
  %x.at = getelementptr %instance, ptr %self, i64 0, i32 3, i64 %a
  %y.at = getelementptr %instance, ptr %self, i64 0, i32 3, i64 %b
  %x = load i64, ptr %x.at
  %y = load i64, ptr %y.at
  %sum = add i64 %x, %y
  ret i64 %sum
}

; With no bytes, either address may be null.
define internal void @copy(ptr %to, ptr %from, i64 %bytes) {
  %none = icmp eq i64 %bytes, 0
  br i1 %none, label %leave, label %copy
copy:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  br label %leave
leave:
  ret void
}

; `calloc` takes no page until it is used, which matters for a reserve that is seldom reached.
define internal i1 @reserve(ptr %block, i64 %bytes, i64 %keep) {
entry:
  %length.at = getelementptr i64, ptr %block, i64 1
  %owned.at = getelementptr i64, ptr %block, i64 2
  %old = load ptr, ptr %block
  %length = load i64, ptr %length.at
  %exists = icmp ne ptr %old, null
  %fits = icmp ule i64 %bytes, %length
  %serves = and i1 %exists, %fits
  br i1 %serves, label %done, label %allocate
allocate:
  %padded = add i64 %bytes, 64
  %owned = call ptr @calloc(i64 %padded, i64 1)
  %failed = icmp eq ptr %owned, null
  br i1 %failed, label %fail, label %move
move:
  %address = ptrtoint ptr %owned to i64
  %below = sub i64 0, %address
  %skip = and i64 %below, 63
  %new = getelementptr i8, ptr %owned, i64 %skip
  %kept = mul i64 %length, %keep
  call void @copy(ptr %new, ptr %old, i64 %kept)
  %old.owned = load ptr, ptr %owned.at
  call void @free(ptr %old.owned)
  store ptr %new, ptr %block
  store i64 %bytes, ptr %length.at
  store ptr %owned, ptr %owned.at
  br label %done
done:
  ret i1 true
fail:
  ret i1 false
}

define internal void @call_kernel(ptr %self, i64 %number, i64 %first, i64 %count) {
entry:
  %arguments = alloca [$arguments x i64]
  %step = alloca {i64, ptr, ptr, i64, i64}
  %grid = getelementptr i64, ptr @operands, i64 %first
  br label %look
look:
  %n = phi i64 [0, %entry], [%n.next, %gather]
  %more = icmp ult i64 %n, %count
  br i1 %more, label %gather, label %start
gather:
  %place = getelementptr [2 x i64], ptr %grid, i64 %n, i64 3
  %argument = call i64 @sum(ptr %self, ptr %place)
  %argument.at = getelementptr i64, ptr %arguments, i64 %n
  store i64 %argument, ptr %argument.at
  %n.next = add i64 %n, 1
  br label %look
start:
  %kernel.at = getelementptr ptr, ptr @kernels, i64 %number
  %kernel = load ptr, ptr %kernel.at
  %tasks.number = load i64, ptr %grid
  %tasks = call i64 @value(ptr %self, i64 %tasks.number)
  %with.kernel = insertvalue {i64, ptr, ptr, i64, i64} zeroinitializer, ptr %kernel, 1
  %with.arguments = insertvalue {i64, ptr, ptr, i64, i64} %with.kernel, ptr %arguments, 2
  %whole = insertvalue {i64, ptr, ptr, i64, i64} %with.arguments, i64 %tasks, 3
  store {i64, ptr, ptr, i64, i64} %whole, ptr %step
  %threads.at = getelementptr %instance, ptr %self, i64 0, i32 1
  %threads = load i64, ptr %threads.at
  %alone = icmp eq i64 %threads, 1
  %pool = select i1 %alone, ptr null, ptr %self
  call void @launch(ptr %pool, ptr %pool, i64 0, ptr %step, i64 %threads)
  ret void
}

define internal i32 @perform(ptr %self, i64 %first) {
entry:
  br label %fetch
fetch:
  %at = phi i64 [%first, %entry], [%at.next, %next], [%b, %jump_unless]
  %at.next = add i64 %at, 1
  %words = getelementptr [5 x i64], ptr @instructions, i64 %at
  %a.at = getelementptr i64, ptr %words, i64 1
  %b.at = getelementptr i64, ptr %words, i64 2
  %operation = load i64, ptr %words
  %a = load i64, ptr %a.at
  %b = load i64, ptr %b.at
  %c = call i64 @word(ptr %words, i64 3)
  %a.register = getelementptr %instance, ptr %self, i64 0, i32 3, i64 %a
  switch i64 %operation, label %stop_unless [
    i64 1, label %jump_unless  i64 2, label %evaluate  i64 3, label %set  i64 4, label %reserve
    i64 5, label %move  i64 6, label %move  i64 7, label %fill  i64 8, label %launch]
stop_unless:
  %required = load i64, ptr %a.register
  %holds = icmp ne i64 %required, 0
  br i1 %holds, label %next, label %stop
stop:
  %code = call i64 @value(ptr %self, i64 %b)
  %narrow = trunc i64 %code to i32
  ret i32 %narrow
jump_unless:
  %condition = load i64, ptr %a.register
  %stays = icmp ne i64 %condition, 0
  br i1 %stays, label %next, label %fetch
evaluate:
  %registers = call ptr @register(ptr %self, i64 0)
  call void @evaluate(ptr @formulas, ptr %registers, i64 %a, i64 %b)
  br label %next
set:
  %sum = call i64 @sum(ptr %self, ptr %b.at)
  store i64 %sum, ptr %a.register
  br label %next
reserve:
  %wanted = call i64 @value(ptr %self, i64 %b)
  %reserved = call i1 @reserve(ptr %a.register, i64 %wanted, i64 %c)
  br i1 %reserved, label %next, label %exhausted
exhausted:
  ret i32 $MEMORY
move:
  %place.word = call i64 @sum(ptr %self, ptr %a.at)
  %host.word = call i64 @value(ptr %self, i64 %c)
  %place = inttoptr i64 %place.word to ptr
  %host = inttoptr i64 %host.word to ptr
  %d = call i64 @word(ptr %words, i64 4)
  %moved = call i64 @value(ptr %self, i64 %d)
  %is.upload = icmp eq i64 %operation, 5
  %to = select i1 %is.upload, ptr %place, ptr %host
  %from = select i1 %is.upload, ptr %host, ptr %place
  call void @copy(ptr %to, ptr %from, i64 %moved)
  br label %next
fill:
  %memory = load ptr, ptr %a.register
  %byte = trunc i64 %b to i8
  %filled = call i64 @value(ptr %self, i64 %c)
  call void @llvm.memset.p0.i64(ptr %memory, i8 %byte, i64 %filled, i1 false)
  br label %next
launch:
  call void @call_kernel(ptr %self, i64 %a, i64 %b, i64 %c)
  br label %next
next:
  br label %fetch
}

; The cores that this process may run on. If there are too many to ask about, there are enough.
define internal i64 @usable_cores() {
  %mask = alloca i1024
  store i1024 -1, ptr %mask
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %bits = load i1024, ptr %mask
  %count = call i1024 @llvm.ctpop.i1024(i1024 %bits)
  %narrow = trunc i1024 %count to i64
  ret i64 %narrow
}

define internal i32 @start_workers(ptr %self, i32 %asked) {
entry:
  %threads.at = getelementptr %instance, ptr %self, i64 0, i32 1
  %cores = call i64 @usable_cores()
  %wide = zext i32 %asked to i64
  %is.open = icmp eq i64 %wide, 0
  %wanted = select i1 %is.open, i64 %cores, i64 %wide
  %threads = call i64 @llvm.smin.i64(i64 %wanted, i64 $threads)
  br label %look
look:
  %n = phi i64 [1, %entry], [%n.next, %start]
  store i64 %n, ptr %threads.at
  %more = icmp ult i64 %n, %threads
  br i1 %more, label %start, label %done
start:
  %own = getelementptr %instance, ptr %self, i64 0, i32 2, i64 %n
  %number.at = getelementptr %worker, ptr %own, i64 0, i32 1
  %handle.at = getelementptr %worker, ptr %own, i64 0, i32 2
  store ptr %self, ptr %own
  store i64 %n, ptr %number.at
  %refusal = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @worker, ptr %own)
  %started = icmp eq i32 %refusal, 0
  %n.next = add i64 %n, 1
  br i1 %started, label %look, label %fail
done:
  ret i32 0
fail:
  ret i32 $THREADS
}

define i32 @net_create(ptr %result, i32 %threads) {
entry:
  %nowhere = icmp eq ptr %result, null
  br i1 %nowhere, label %refuse, label %clear
clear:
  store ptr null, ptr %result
  %negative = icmp slt i32 %threads, 0
  br i1 %negative, label %refuse, label %ask
refuse:
  ret i32 $ARGUMENT
ask:
  %suits = call i1 @suits()
  br i1 %suits, label %allocate, label %unsuited
unsuited:
  ret i32 $DEVICE
allocate:
  %end = getelementptr %instance, ptr null, i64 1
  %exact = ptrtoint ptr %end to i64
  %padded = add i64 %exact, 63
  %bytes = and i64 %padded, -64
  %self = call ptr @aligned_alloc(i64 64, i64 %bytes)
  %failed = icmp eq ptr %self, null
  br i1 %failed, label %exhausted, label %prepare
exhausted:
  ret i32 $MEMORY
prepare:
  call void @llvm.memset.p0.i64(ptr %self, i8 0, i64 %bytes, i1 false)
  call void @open_pool(ptr %self)
  %registers = call ptr @register(ptr %self, i64 0)
  %register.bytes = mul i64 $registers, 8
  call void @copy(ptr %registers, ptr @first_values, i64 %register.bytes)
  %own.at = call ptr @register(ptr %self, i64 $own_address)
  store ptr %registers, ptr %own.at
  %weights.at = call ptr @register(ptr %self, i64 $weights_address)
  store ptr @weights, ptr %weights.at
  %performed = call i32 @perform(ptr %self, i64 $create)
  %is.ready = icmp eq i32 %performed, 0
  br i1 %is.ready, label %start, label %undo
start:
  %started = call i32 @start_workers(ptr %self, i32 %threads)
  %has.started = icmp eq i32 %started, 0
  br i1 %has.started, label %done, label %undo
undo:
  %code = phi i32 [%performed, %prepare], [%started, %start]
  call void @net_destroy(ptr %self)
  ret i32 %code
done:
  store ptr %self, ptr %result
  ret i32 0
}

define void @net_destroy(ptr %self) {
entry:
  %absent = icmp eq ptr %self, null
  br i1 %absent, label %leave, label %close
close:
  call void @close_pool(ptr %self)
  %threads.at = getelementptr %instance, ptr %self, i64 0, i32 1
  %threads = load i64, ptr %threads.at
  br label %workers
workers:
  %n = phi i64 [1, %close], [%n.next, %join]
  %more = icmp ult i64 %n, %threads
  br i1 %more, label %join, label %blocks
join:
  %handle.at = getelementptr %instance, ptr %self, i64 0, i32 2, i64 %n, i32 2
  %handle = load i64, ptr %handle.at
  call i32 @pthread_join(i64 %handle, ptr null)
  %n.next = add i64 %n, 1
  br label %workers
blocks:
  %k = phi i64 [0, %workers], [%k.next, %release]
  %block = call i64 @word(ptr @blocks, i64 %k)
  %is.end = icmp eq i64 %block, 0
  br i1 %is.end, label %finish, label %release
release:
  %owned.number = add i64 %block, 2
  %owned.at = call ptr @register(ptr %self, i64 %owned.number)
  %owned = load ptr, ptr %owned.at
  call void @free(ptr %owned)
  %k.next = add i64 %k, 1
  br label %blocks
finish:
  call void @free(ptr %self)
  br label %leave
leave:
  ret void
}

; Copies a caller's array into the registers from `first` up to `end`, unless it is null.
define internal void @take(ptr %self, i64 %first, i64 %end, ptr %array) {
  %to = call ptr @register(ptr %self, i64 %first)
  %count = sub i64 %end, %first
  %all = shl i64 %count, 3
  %absent = icmp eq ptr %array, null
  %bytes = select i1 %absent, i64 0, i64 %all
  call void @copy(ptr %to, ptr %array, i64 %bytes)
  ret void
}

define i32 @net_run(ptr %self, ptr %inputs, ptr %outputs) {
entry:
  %absent = icmp eq ptr %self, null
  br i1 %absent, label %refuse, label %run
refuse:
  ret i32 $ARGUMENT
run:
  %pointers = call ptr @register(ptr %self, i64 $pointers)
  %count = add i64 $inputs, $outputs
  %bytes = shl i64 %count, 3
  call void @llvm.memset.p0.i64(ptr %pointers, i8 0, i64 %bytes, i1 false)
  %middle = add i64 $pointers, $inputs
  %end = add i64 %middle, $outputs
  call void @take(ptr %self, i64 $pointers, i64 %middle, ptr %inputs)
  call void @take(ptr %self, i64 %middle, i64 %end, ptr %outputs)
  %code = call i32 @perform(ptr %self, i64 $run)
  ret i32 %code
}

define i32 @net_resize(ptr %self, ptr %shapes, i64 %limit) {
entry:
  %absent = icmp eq ptr %self, null
  br i1 %absent, label %refuse, label %begin
refuse:
  ret i32 $ARGUMENT
begin:
  %limit.at = call ptr @register(ptr %self, i64 $limit)
  store i64 %limit, ptr %limit.at
  %unchanged = icmp eq ptr %shapes, null
  %count = select i1 %unchanged, i64 0, i64 $inputs
  br label %look
look:
  %n = phi i64 [0, %begin], [%n.next, %take]
  %more = icmp ult i64 %n, %count
  br i1 %more, label %take, label %resize
take:
  %n.next = add i64 %n, 1
  %first = call i64 @word(ptr @input_starts, i64 %n)
  %end = call i64 @word(ptr @input_starts, i64 %n.next)
  %shape.at = getelementptr ptr, ptr %shapes, i64 %n
  %shape = load ptr, ptr %shape.at
  call void @take(ptr %self, i64 %first, i64 %end, ptr %shape)
  br label %look
resize:
  %code = call i32 @perform(ptr %self, i64 $resize)
  ret i32 %code
}

define i32 @net_reset(ptr %self) {
  %absent = icmp eq ptr %self, null
  br i1 %absent, label %refuse, label %reset
refuse:
  ret i32 $ARGUMENT
reset:
  %code = call i32 @perform(ptr %self, i64 $reset)
  ret i32 %code
}

define internal i1 @is_output(ptr %self, i32 %output) {
  %present = icmp ne ptr %self, null
  %listed = icmp ult i32 %output, $outputs
  %both = and i1 %present, %listed
  ret i1 %both
}

define i64 @net_output_bytes(ptr %self, i32 %output) {
  %exists = call i1 @is_output(ptr %self, i32 %output)
  br i1 %exists, label %read, label %none
none:
  ret i64 0
read:
  %wide = zext i32 %output to i64
  %n = add i64 %wide, $output_bytes
  %bytes = call i64 @value(ptr %self, i64 %n)
  ret i64 %bytes
}

define ptr @net_output_shape(ptr %self, i32 %output) {
  %exists = call i1 @is_output(ptr %self, i32 %output)
  br i1 %exists, label %find, label %none
none:
  ret ptr null
find:
  %wide = zext i32 %output to i64
  %first = call i64 @word(ptr @output_starts, i64 %wide)
  %shape = call ptr @register(ptr %self, i64 %first)
  ret ptr %shape
}

define i64 @net_arena_bytes(ptr %self) {
  %absent = icmp eq ptr %self, null
  br i1 %absent, label %none, label %read
none:
  ret i64 0
read:
  %bytes = call i64 @value(ptr %self, i64 $arena_bytes)
  ret i64 %bytes
}

define ptr @net_error(i32 %code) {
  %known = icmp ult i32 %code, $last_message
  %n = select i1 %known, i32 %code, i32 $last_message
  %at = getelementptr ptr, ptr @messages, i32 %n
  %message = load ptr, ptr %at
  ret ptr %message
}
