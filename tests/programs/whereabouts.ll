; IR that every LLVM from 19 on can read, which clang 22's output is not.
@self = private constant [15 x i8] c"/proc/self/exe\00"
@format = private constant [17 x i8] c"in %s\0Aroot %.1f\0A\00"
@path = global [4096 x i8] zeroinitializer

declare i64 @readlink(ptr, ptr, i64)
declare double @cbrt(double) nobuiltin
declare i32 @printf(ptr, ...)

define i32 @main() {
  call i64 @readlink(ptr @self, ptr @path, i64 4095)
  %root = call double @cbrt(double 27.0)
  call i32 (ptr, ...) @printf(ptr @format, ptr @path, double %root)
  ret i32 7
}

!llvm.module.flags = !{!0}
!0 = !{i32 8, !"PIC Level", i32 2}
