; Walks a table of steps, and shares each kernel's tasks among a pool of threads.
;
; A step is five 64-bit words; see runtime/cpu/table.py. The pool's words, a cache line apart:
;     0   taken by a run; at 1 the next pool or null; in the first pool, at 2 the runs in progress
;         and at 3 the cores that they share
;     8   the job: serial << 20 | threads << 11 | tasks, and at 9 its step
;    16   tasks done
;    24   512 less the lowest number of a sleeping worker, or 0; at 25 whether the pool is closed
;    32   a mutex, and at 48 a condition
;    64 + 8 * n   the serial of the last job in which task n was claimed
;
; A run takes the first pool that is free, and works alone if there is none. Before each kernel it
; works out its part of the cores, so it gets them all back when the other runs have ended.
;
; Nobody waits for a thread, only for claimed tasks: a worker that is asleep or descheduled just
; leaves its share to the others. RELAX is the processor's hint for a spinning loop.
; The clock and the locks are in posix.ll and windows.ll.

define internal i64 @word(ptr %words, i64 %n) alwaysinline {
  %at = getelementptr i64, ptr %words, i64 %n
  %value = load i64, ptr %at
  ret i64 %value
}

define internal void @run_task(ptr %step, i64 %task, i64 %thread) alwaysinline {
  %kernel.at = getelementptr i64, ptr %step, i64 1
  %kernel = load ptr, ptr %kernel.at
  %arguments.at = getelementptr i64, ptr %step, i64 2
  %arguments = load ptr, ptr %arguments.at
  call void %kernel(ptr %arguments, i64 %task, i64 %thread)
  ret void
}

; Spins 200 times, then yields, so that more threads than cores still make progress.
define internal void @pause(i64 %spins) {
  %early = icmp ult i64 %spins, 200
  br i1 %early, label %relax, label %yield
relax:
  RELAX
  ret void
yield:
  call void @give_way()
  ret void
}

; Claims tasks: first this thread's own share, which is warm in its cache, then the others' from
; their far end.
define internal void @work(ptr %pool, i64 %job, i64 %thread) {
entry:
  %serial = lshr i64 %job, 20
  %tasks = and i64 %job, 2047
  %upper = lshr i64 %job, 11
  %threads = and i64 %upper, 511
  %scaled = mul i64 %thread, %tasks
  %first = udiv i64 %scaled, %threads
  %scaled.next = add i64 %scaled, %tasks
  %last = udiv i64 %scaled.next, %threads
  %share = sub i64 %last, %first
  %step.at = getelementptr i64, ptr %pool, i64 9
  %done = getelementptr i64, ptr %pool, i64 16
  br label %look
look:
  %n = phi i64 [0, %entry], [%n.next, %next]
  %finished = phi i64 [0, %entry], [%finished.next, %next]
  %own = icmp ult i64 %n, %share
  %forward = add i64 %first, %n
  %from.end = sub i64 %tasks, %n
  %behind = add i64 %from.end, %last
  %behind.one = sub i64 %behind, 1
  %backward = urem i64 %behind.one, %tasks
  %task = select i1 %own, i64 %forward, i64 %backward
  %line = shl i64 %task, 3
  %slot = add i64 %line, 64
  %claim = getelementptr i64, ptr %pool, i64 %slot
  %seen = load atomic i64, ptr %claim monotonic, align 8
  %open = icmp ult i64 %seen, %serial
  br i1 %open, label %try, label %next
try:
  %before = atomicrmw umax ptr %claim, i64 %serial acq_rel
  %won = icmp ult i64 %before, %serial
  br i1 %won, label %run, label %next
run:
  ; The job cannot end, nor its step change, before this task is counted.
  %step = load ptr, ptr %step.at
  call void @run_task(ptr %step, i64 %task, i64 %thread)
  %more = add i64 %finished, 1
  br label %next
next:
  %finished.next = phi i64 [%finished, %look], [%finished, %try], [%more, %run]
  %n.next = add i64 %n, 1
  %again = icmp ult i64 %n.next, %tasks
  br i1 %again, label %look, label %count
count:
  %idle = icmp eq i64 %finished.next, 0
  br i1 %idle, label %leave, label %report
report:
  atomicrmw add ptr %done, i64 %finished.next release
  br label %leave
leave:
  ret void
}

; A worker's whole life, which ends with `close_pool`. `self` holds the pool and the thread's number.
define ptr @worker(ptr %self) {
entry:
  %pool = load ptr, ptr %self
  %thread = call i64 @word(ptr %self, i64 1)
  %job.at = getelementptr i64, ptr %pool, i64 8
  %sleepers = getelementptr i64, ptr %pool, i64 24
  %mutex = getelementptr i64, ptr %pool, i64 32
  %condition = getelementptr i64, ptr %pool, i64 48
  br label %watch
watch:
  %last = phi i64 [0, %entry], [%job, %take], [%job, %spin], [%job, %sleep]
  %spins = phi i64 [0, %entry], [0, %take], [%spins.next, %spin], [0, %sleep]
  %job = load atomic i64, ptr %job.at acquire, align 8
  %new = icmp ne i64 %job, %last
  %upper = lshr i64 %job, 11
  %threads = and i64 %upper, 511
  %invited = icmp ult i64 %thread, %threads
  %wanted = and i1 %new, %invited
  br i1 %wanted, label %take, label %wait
take:
  call void @work(ptr %pool, i64 %job, i64 %thread)
  br label %watch
wait:
  %patient = icmp ult i64 %spins, 3000
  br i1 %patient, label %spin, label %tire
spin:
  call void @pause(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %watch
tire:
  call void @lock(ptr %mutex)
  %closed = call i64 @word(ptr %pool, i64 25)
  %is.open = icmp eq i64 %closed, 0
  br i1 %is.open, label %sleep, label %leave
sleep:
  %mark = sub i64 512, %thread
  atomicrmw umax ptr %sleepers, i64 %mark monotonic
  call void @await(ptr %condition, ptr %mutex)
  call void @unlock(ptr %mutex)
  br label %watch
leave:
  call void @unlock(ptr %mutex)
  ret ptr null
}

; Makes a pool of zeroed memory ready for its workers.
define void @open_pool(ptr %pool) {
  %mutex = getelementptr i64, ptr %pool, i64 32
  %condition = getelementptr i64, ptr %pool, i64 48
  call void @prepare_lock(ptr %mutex, ptr %condition)
  ret void
}

; Each worker ends when it would next go to sleep.
define void @close_pool(ptr %pool) {
  %closed = getelementptr i64, ptr %pool, i64 25
  %mutex = getelementptr i64, ptr %pool, i64 32
  %condition = getelementptr i64, ptr %pool, i64 48
  call void @lock(ptr %mutex)
  store i64 1, ptr %closed
  call void @unlock(ptr %mutex)
  call void @wake_all(ptr %condition)
  ret void
}

define internal void @share(ptr %pool, ptr %step, i64 %tasks, i64 %threads) {
entry:
  %job.at = getelementptr i64, ptr %pool, i64 8
  %step.at = getelementptr i64, ptr %pool, i64 9
  %done = getelementptr i64, ptr %pool, i64 16
  %sleepers = getelementptr i64, ptr %pool, i64 24
  %mutex = getelementptr i64, ptr %pool, i64 32
  %condition = getelementptr i64, ptr %pool, i64 48
  %old = load atomic i64, ptr %job.at monotonic, align 8
  %old.full = or i64 %old, 1048575
  %serial = add i64 %old.full, 1
  %upper = shl i64 %threads, 11
  %sizes = or i64 %upper, %tasks
  %job = or i64 %serial, %sizes
  store ptr %step, ptr %step.at
  store atomic i64 0, ptr %done monotonic, align 8
  store atomic i64 %job, ptr %job.at release, align 8
  %sleeping = load atomic i64, ptr %sleepers monotonic, align 8
  %lowest = sub i64 512, %sleeping
  %awake = icmp uge i64 %lowest, %threads
  br i1 %awake, label %join, label %wake
wake:
  call void @lock(ptr %mutex)
  store atomic i64 0, ptr %sleepers monotonic, align 8
  call void @unlock(ptr %mutex)
  call void @wake_all(ptr %condition)
  br label %join
join:
  call void @work(ptr %pool, i64 %job, i64 0)
  br label %watch
watch:
  %spins = phi i64 [0, %join], [%spins.next, %spin]
  %finished = load atomic i64, ptr %done acquire, align 8
  %all = icmp eq i64 %finished, %tasks
  br i1 %all, label %leave, label %spin
spin:
  call void @pause(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %watch
leave:
  ret void
}

; Counts a run in, and gives it the first free pool of the list, or null, with that pool's number.
define internal {ptr, i64} @enter(ptr %pools) {
entry:
  %none = icmp eq ptr %pools, null
  br i1 %none, label %leave, label %count
count:
  %runs = getelementptr i64, ptr %pools, i64 2
  atomicrmw add ptr %runs, i64 1 monotonic
  br label %ask
ask:
  %pool = phi ptr [%pools, %count], [%following, %next]
  %n = phi i64 [0, %count], [%n.next, %next]
  %taken = atomicrmw xchg ptr %pool, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %leave, label %next
next:
  %link = getelementptr i64, ptr %pool, i64 1
  %following = load atomic ptr, ptr %link acquire, align 8
  %n.next = add i64 %n, 1
  %more = icmp ne ptr %following, null
  br i1 %more, label %ask, label %leave
leave:
  %found = phi ptr [null, %entry], [%pool, %ask], [null, %next]
  %number = phi i64 [0, %entry], [%n, %ask], [0, %next]
  %half = insertvalue {ptr, i64} poison, ptr %found, 0
  %both = insertvalue {ptr, i64} %half, i64 %number, 1
  ret {ptr, i64} %both
}

define internal void @depart(ptr %pools, ptr %pool) {
entry:
  %none = icmp eq ptr %pool, null
  br i1 %none, label %look, label %free
free:
  store atomic i64 0, ptr %pool release, align 8
  br label %look
look:
  %uncounted = icmp eq ptr %pools, null
  br i1 %uncounted, label %leave, label %count
count:
  %runs = getelementptr i64, ptr %pools, i64 2
  atomicrmw sub ptr %runs, i64 1 monotonic
  br label %leave
leave:
  ret void
}

; How many of its threads the run in this pool may use now. Earlier pools get the odd cores.
define internal i64 @allowance(ptr %pools, i64 %number, i64 %threads) {
entry:
  %runs.at = getelementptr i64, ptr %pools, i64 2
  %runs = load atomic i64, ptr %runs.at monotonic, align 8
  %only = icmp ule i64 %runs, 1
  br i1 %only, label %all, label %divide
all:
  ret i64 %threads
divide:
  %cores = call i64 @word(ptr %pools, i64 3)
  %even = udiv i64 %cores, %runs
  %odd = urem i64 %cores, %runs
  %early = icmp ult i64 %number, %odd
  %extra = zext i1 %early to i64
  %part = add i64 %even, %extra
  %fewer = icmp ult i64 %part, %threads
  %allowed = select i1 %fewer, i64 %part, i64 %threads
  ret i64 %allowed
}

; Runs a kernel's tasks, if it has any: on the pool if there is one and it is worth it, else here.
define internal void @launch(ptr %pools, ptr %pool, i64 %number, ptr %step, i64 %most) {
entry:
  %tasks = call i64 @word(ptr %step, i64 3)
  %none = icmp eq i64 %tasks, 0
  br i1 %none, label %leave, label %choose
choose:
  %several = icmp ugt i64 %tasks, 1
  %pooled = icmp ne ptr %pool, null
  %worth = and i1 %several, %pooled
  br i1 %worth, label %ask, label %alone
ask:
  %threads = call i64 @allowance(ptr %pools, i64 %number, i64 %most)
  %helped = icmp ugt i64 %threads, 1
  br i1 %helped, label %together, label %alone
together:
  call void @share(ptr %pool, ptr %step, i64 %tasks, i64 %threads)
  ret void
alone:
  %task = phi i64 [0, %choose], [0, %ask], [%task.next, %alone]
  call void @run_task(ptr %step, i64 %task, i64 0)
  %task.next = add i64 %task, 1
  %more = icmp ult i64 %task.next, %tasks
  br i1 %more, label %alone, label %leave
leave:
  ret void
}

; `walk` holds the first step, the step to go on from or null, the first pool or null, the number
; of threads and whether calls are timed. Returns 0 at the end. After a loop has run for 50 ms it
; notes the step and returns 1, so that Python can see a signal.
define i32 @walk(ptr %walk) {
entry:
  %first = load ptr, ptr %walk
  %resume.at = getelementptr i64, ptr %walk, i64 1
  %resume = load ptr, ptr %resume.at
  store ptr null, ptr %resume.at
  %fresh = icmp eq ptr %resume, null
  %start = select i1 %fresh, ptr %first, ptr %resume
  %pools.at = getelementptr i64, ptr %walk, i64 2
  %pools = load ptr, ptr %pools.at
  %place = call {ptr, i64} @enter(ptr %pools)
  %pool = extractvalue {ptr, i64} %place, 0
  %number = extractvalue {ptr, i64} %place, 1
  %threads = call i64 @word(ptr %walk, i64 3)
  %timed = call i64 @word(ptr %walk, i64 4)
  %deadline = alloca i64
  store i64 0, ptr %deadline
  br label %fetch
fetch:
  %step = phi ptr [%start, %entry], [%following, %patch], [%following, %plain], [%following, %time],
                  [%following, %round], [%target, %finish], [%target, %back], [%target, %clock]
  %following = getelementptr i64, ptr %step, i64 5
  %operation = call i64 @word(ptr %step, i64 0)
  %a = call i64 @word(ptr %step, i64 1)
  %b = call i64 @word(ptr %step, i64 2)
  %c = call i64 @word(ptr %step, i64 3)
  %target = inttoptr i64 %c to ptr
  %tally.at = getelementptr i64, ptr %step, i64 4
  %tally = load i64, ptr %tally.at
  switch i64 %operation, label %end [i64 1, label %patch  i64 2, label %call  i64 3, label %test
                                     i64 4, label %back]
patch:
  %from = inttoptr i64 %a to ptr
  %to = inttoptr i64 %b to ptr
  %address = load i64, ptr %from
  store i64 %address, ptr %to
  br label %fetch
call:
  %untimed = icmp eq i64 %timed, 0
  br i1 %untimed, label %plain, label %time
plain:
  call void @launch(ptr %pools, ptr %pool, i64 %number, ptr %step, i64 %threads)
  br label %fetch
time:
  %began = call i64 @now()
  call void @launch(ptr %pools, ptr %pool, i64 %number, ptr %step, i64 %threads)
  %ended = call i64 @now()
  %took = sub i64 %ended, %began
  %total = add i64 %tally, %took
  store i64 %total, ptr %tally.at
  br label %fetch
test:
  %flag.at = inttoptr i64 %b to ptr
  %flag = load i8, ptr %flag.at
  %holds = icmp ne i8 %flag, 0
  %left = icmp ult i64 %tally, %a
  %goes = and i1 %holds, %left
  br i1 %goes, label %round, label %finish
round:
  %rounds = add i64 %tally, 1
  store i64 %rounds, ptr %tally.at
  br label %fetch
finish:
  store i64 0, ptr %tally.at
  br label %fetch
back:
  %laps = add i64 %tally, 1
  store i64 %laps, ptr %tally.at
  %phase = and i64 %laps, 15
  %due = icmp eq i64 %phase, 0
  br i1 %due, label %clock, label %fetch
clock:
  %present = call i64 @now()
  %known = load i64, ptr %deadline
  %unset = icmp eq i64 %known, 0
  %later = add i64 %present, 50000000
  %limit = select i1 %unset, i64 %later, i64 %known
  store i64 %limit, ptr %deadline
  %early = icmp ult i64 %present, %limit
  br i1 %early, label %fetch, label %interrupt
interrupt:
  store ptr %target, ptr %resume.at
  call void @depart(ptr %pools, ptr %pool)
  ret i32 1
end:
  call void @depart(ptr %pools, ptr %pool)
  ret i32 0
}
