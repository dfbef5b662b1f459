// One small function with an unwind table. in_process.cpp makes many modules of its object file, by
// replacing the digits in the name and the constant.
int module_00000(int n) { return n + 0x5a5a5a5a; }
