; Calls a function with more values live than there are callee-saved registers, so that each of
; those holds one. What was in %before must then be in %after.

define void @keeps_registers(ptr %function, ptr %cells, ptr %clobber, i64 %exit,
                             ptr %before, ptr %after) "frame-pointer"="none" {
  %kept = load volatile { [14 x i64], [10 x double] }, ptr %before
  %result = call { i64, double } %function(ptr %cells, ptr %clobber, i64 %exit)
  store volatile { [14 x i64], [10 x double] } %kept, ptr %after
  %end = getelementptr i64, ptr %after, i64 24
  store { i64, double } %result, ptr %end
  ret void
}
