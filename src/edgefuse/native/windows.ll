; The functions of posix.ll, for Windows.

declare i32 @SwitchToThread()
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
declare void @AcquireSRWLockExclusive(ptr)
declare void @ReleaseSRWLockExclusive(ptr)
declare i32 @SleepConditionVariableSRW(ptr, ptr, i32, i32)
declare void @WakeAllConditionVariable(ptr)

define internal i64 @now() {
  %answer = alloca i64
  call i32 @QueryPerformanceCounter(ptr %answer)
  %ticks = load i64, ptr %answer
  call i32 @QueryPerformanceFrequency(ptr %answer)
  %each.second = load i64, ptr %answer
  %seconds = udiv i64 %ticks, %each.second
  %left = urem i64 %ticks, %each.second
  %scaled = mul i64 %left, 1000000000
  %rest = udiv i64 %scaled, %each.second
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %rest
  ret i64 %nanoseconds
}

define internal void @give_way() {
  call i32 @SwitchToThread()
  ret void
}

; Zeros are a free lock, and a condition that nobody waits for.
define internal void @prepare_lock(ptr %mutex, ptr %condition) {
  ret void
}

define internal void @lock(ptr %mutex) {
  call void @AcquireSRWLockExclusive(ptr %mutex)
  ret void
}

define internal void @unlock(ptr %mutex) {
  call void @ReleaseSRWLockExclusive(ptr %mutex)
  ret void
}

define internal void @await(ptr %condition, ptr %mutex) {
  call i32 @SleepConditionVariableSRW(ptr %condition, ptr %mutex, i32 -1, i32 0)
  ret void
}

define internal void @wake_all(ptr %condition) {
  call void @WakeAllConditionVariable(ptr %condition)
  ret void
}
