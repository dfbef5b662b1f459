; `scale(box, factor)`, with `unbox` inlined, compiled on the guess that the box holds an integer.
; A box is its type and then its payload. %ticks is called before the guard, so that values have
; to outlive a call.

declare i64 @llvm.experimental.deoptimize.i64(...)

define i64 @scale(ptr %box, i32 %factor, double %weight, ptr %ticks) uwtable {
  %now = call i64 %ticks()
  %is_late = icmp sgt i64 %now, 1000
  %type = load ptr, ptr %box
  %is_integer = icmp eq ptr %type, inttoptr (i64 1 to ptr)
  br i1 %is_integer, label %fast, label %slow

fast:
  %at = getelementptr i64, ptr %box, i64 1
  %payload = load i64, ptr %at
  %wide = sext i32 %factor to i64
  %product = mul i64 %payload, %wide
  ret i64 %product

slow:
  %result = call i64 (...) @llvm.experimental.deoptimize.i64()
      [ "deopt"(ptr %box, i32 %factor, double %weight, i64 %now, i1 %is_late, ptr %type,
                i64 -3, i64 81985529216486895) ]
  ret i64 %result
}
