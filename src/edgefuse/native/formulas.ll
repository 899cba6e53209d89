; Evaluates the instructions that formulas.py writes.
;
; An instruction is five 64-bit words: an operation, the register of its result, and three operand
; registers. A register holds an integer, or the bits of a double. Sums and products of integers stop
; at the ends of their range, so a size that overflows stays too large and is refused.

declare i64 @llvm.sadd.sat.i64(i64, i64)
declare {i64, i1} @llvm.smul.with.overflow.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.ctlz.i64(i64, i1)
declare i64 @llvm.fptosi.sat.i64.f64(double)
declare double @llvm.floor.f64(double)
declare double @llvm.rint.f64(double)
declare double @llvm.sqrt.f64(double)

; The lowest offset at which `wanted` bytes miss every rival, and cross no multiple of `cap`.
; `rivals` is a count, and then for each rival the registers of its start and its end.
define internal i64 @first_fit(ptr %registers, i64 %wanted, ptr %rivals, i64 %cap) {
entry:
  %size = call i64 @llvm.smax.i64(i64 %wanted, i64 0)
  %large = icmp sge i64 %size, 1024
  %mask = select i1 %large, i64 63, i64 15
  %unmask = xor i64 %mask, -1
  %count = load i64, ptr %rivals
  %words = shl i64 %count, 1
  br label %look
look:
  %n = phi i64 [0, %entry], [%n.next, %test], [%n.next, %move], [0, %checked]
  %at = phi i64 [0, %entry], [%at, %test], [%moved, %move], [%at, %checked]
  %began = phi i64 [0, %entry], [%began, %test], [%began, %move], [%at, %checked]
  %more = icmp ult i64 %n, %words
  br i1 %more, label %test, label %checked
test:
  %n.first = add i64 %n, 1
  %n.next = add i64 %n, 2
  %start.number = call i64 @word(ptr %rivals, i64 %n.first)
  %end.number = call i64 @word(ptr %rivals, i64 %n.next)
  %start = call i64 @word(ptr %registers, i64 %start.number)
  %end = call i64 @word(ptr %registers, i64 %end.number)
  %reach = add i64 %at, %size
  %low = call i64 @llvm.smax.i64(i64 %at, i64 %start)
  %high = call i64 @llvm.smin.i64(i64 %reach, i64 %end)
  %meets = icmp slt i64 %low, %high
  br i1 %meets, label %move, label %look
move:
  %padded = add i64 %end, %mask
  %aligned = and i64 %padded, %unmask
  %within = urem i64 %aligned, %cap
  %room = sub i64 %cap, %within
  %crosses = icmp sgt i64 %size, %room
  %skip = select i1 %crosses, i64 %room, i64 0
  %moved = add i64 %aligned, %skip
  br label %look
checked:
  %settled = icmp eq i64 %at, %began
  br i1 %settled, label %leave, label %look
leave:
  ret i64 %at
}

; Rounds `count` up to a multiple of `least`, or of a quarter of its highest bit if that is more.
define internal i64 @coarsen(i64 %count, i64 %least) {
  %odd = or i64 %count, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %odd, i1 true)
  %quarter = lshr i64 2305843009213693952, %zeros
  %step = call i64 @llvm.smax.i64(i64 %quarter, i64 %least)
  %below = sub i64 %step, 1
  %padded = call i64 @llvm.sadd.sat.i64(i64 %count, i64 %below)
  %mask = sub i64 0, %step
  %rounded = and i64 %padded, %mask
  ret i64 %rounded
}

; Rounds toward zero. A divisor of 0 gives 0.
define internal i64 @quotient(i64 %a, i64 %b) {
  %shifted = add i64 %b, 1
  %traps = icmp ult i64 %shifted, 2
  %divisor = select i1 %traps, i64 1, i64 %b
  %safe = sdiv i64 %a, %divisor
  %special = mul i64 %a, %b
  %result = select i1 %traps, i64 %special, i64 %safe
  ret i64 %result
}

define internal i64 @integer(i64 %operation, i64 %a, i64 %b, i64 %c) {
  switch i64 %operation, label %add [
    i64 1, label %multiply  i64 2, label %divide  i64 3, label %floor_divide  i64 4, label %min
    i64 5, label %max  i64 6, label %less  i64 7, label %equal  i64 8, label %and  i64 9, label %or
    i64 10, label %xor  i64 11, label %select]
add:
  %sum = call i64 @llvm.sadd.sat.i64(i64 %a, i64 %b)
  %larger = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  %stuck = icmp eq i64 %larger, 9223372036854775807
  %added = select i1 %stuck, i64 %larger, i64 %sum
  ret i64 %added
multiply:
  %pair = call {i64, i1} @llvm.smul.with.overflow.i64(i64 %a, i64 %b)
  %product = extractvalue {i64, i1} %pair, 0
  %overflows = extractvalue {i64, i1} %pair, 1
  %signs = xor i64 %a, %b
  %negative = ashr i64 %signs, 63
  %limit = xor i64 %negative, 9223372036854775807
  %multiplied = select i1 %overflows, i64 %limit, i64 %product
  ret i64 %multiplied
divide:
  %divided = call i64 @quotient(i64 %a, i64 %b)
  ret i64 %divided
floor_divide:
  %whole = call i64 @quotient(i64 %a, i64 %b)
  %covered = mul i64 %whole, %b
  %inexact = icmp ne i64 %covered, %a
  %divides = icmp ne i64 %b, 0
  %both = xor i64 %a, %b
  %opposite = icmp slt i64 %both, 0
  %rounded = and i1 %inexact, %divides
  %upward = and i1 %rounded, %opposite
  %step = sext i1 %upward to i64
  %floored = add i64 %whole, %step
  ret i64 %floored
min:
  %least = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  ret i64 %least
max:
  %most = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  ret i64 %most
less:
  %is.less = icmp slt i64 %a, %b
  %less.word = zext i1 %is.less to i64
  ret i64 %less.word
equal:
  %is.equal = icmp eq i64 %a, %b
  %equal.word = zext i1 %is.equal to i64
  ret i64 %equal.word
and:
  %in.both = and i64 %a, %b
  ret i64 %in.both
or:
  %in.either = or i64 %a, %b
  ret i64 %in.either
xor:
  %in.one = xor i64 %a, %b
  ret i64 %in.one
select:
  %holds = icmp ne i64 %a, 0
  %chosen = select i1 %holds, i64 %b, i64 %c
  ret i64 %chosen
}

define internal i64 @real(i64 %operation, i64 %a, i64 %b) {
  %x = bitcast i64 %a to double
  %y = bitcast i64 %b to double
  switch i64 %operation, label %add [
    i64 13, label %multiply  i64 14, label %divide  i64 15, label %floor  i64 16, label %rint
    i64 17, label %sqrt  i64 18, label %single  i64 19, label %from_integer  i64 20, label %to_integer
    i64 21, label %less  i64 22, label %equal]
add:
  %sum = fadd double %x, %y
  br label %leave
multiply:
  %product = fmul double %x, %y
  br label %leave
divide:
  %ratio = fdiv double %x, %y
  br label %leave
floor:
  %floored = call double @llvm.floor.f64(double %x)
  br label %leave
rint:
  %nearest = call double @llvm.rint.f64(double %x)
  br label %leave
sqrt:
  %root = call double @llvm.sqrt.f64(double %x)
  br label %leave
single:
  %narrow = fptrunc double %x to float
  %widened = fpext float %narrow to double
  br label %leave
from_integer:
  %converted = sitofp i64 %a to double
  br label %leave
to_integer:
  %whole = call i64 @llvm.fptosi.sat.i64.f64(double %x)
  ret i64 %whole
less:
  %is.less = fcmp olt double %x, %y
  %less.word = zext i1 %is.less to i64
  ret i64 %less.word
equal:
  %is.equal = fcmp oeq double %x, %y
  %equal.word = zext i1 %is.equal to i64
  ret i64 %equal.word
leave:
  %result = phi double [%sum, %add], [%product, %multiply], [%ratio, %divide], [%floored, %floor],
                       [%nearest, %rint], [%root, %sqrt], [%widened, %single],
                       [%converted, %from_integer]
  %bits = bitcast double %result to i64
  ret i64 %bits
}

; Runs the instructions from word `start` of `code` up to word `stop`.
define void @evaluate(ptr %code, ptr %registers, i64 %start, i64 %stop) {
entry:
  br label %fetch
fetch:
  %at = phi i64 [%start, %entry], [%at.next, %store]
  %more = icmp ult i64 %at, %stop
  br i1 %more, label %decode, label %leave
decode:
  %words = getelementptr i64, ptr %code, i64 %at
  %operation = load i64, ptr %words
  %result.number = call i64 @word(ptr %words, i64 1)
  %a.number = call i64 @word(ptr %words, i64 2)
  %b.number = call i64 @word(ptr %words, i64 3)
  %c.number = call i64 @word(ptr %words, i64 4)
  %a = call i64 @word(ptr %registers, i64 %a.number)
  %b = call i64 @word(ptr %registers, i64 %b.number)
  %c = call i64 @word(ptr %registers, i64 %c.number)
  %is.integer = icmp ult i64 %operation, 12
  br i1 %is.integer, label %integer, label %other
integer:
  %from.integer = call i64 @integer(i64 %operation, i64 %a, i64 %b, i64 %c)
  br label %store
other:
  %is.real = icmp ult i64 %operation, 23
  br i1 %is.real, label %real, label %special
special:
  %is.place = icmp eq i64 %operation, 23
  br i1 %is.place, label %place, label %coarsen
coarsen:
  %coarse = call i64 @coarsen(i64 %a, i64 %b)
  br label %store
real:
  %from.real = call i64 @real(i64 %operation, i64 %a, i64 %b)
  br label %store
place:
  %rivals = getelementptr i64, ptr %registers, i64 %b.number
  %offset = call i64 @first_fit(ptr %registers, i64 %a, ptr %rivals, i64 %c)
  br label %store
store:
  %result = phi i64 [%from.integer, %integer], [%from.real, %real], [%offset, %place],
                    [%coarse, %coarsen]
  %result.at = getelementptr i64, ptr %registers, i64 %result.number
  store i64 %result, ptr %result.at
  %at.next = add i64 %at, 5
  br label %fetch
leave:
  ret void
}
