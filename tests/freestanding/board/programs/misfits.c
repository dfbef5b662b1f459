// Programs that the board cannot load or start. A macro picks one.
#if defined(UNKNOWN_SYMBOL)
int puts(const char *);
int main(void) { return puts("unreachable"); }

#elif defined(TOO_LARGE)
volatile char larger_than_ram[32 << 20];
int main(void) { return larger_than_ram[0]; }

#elif defined(WRITABLE_CODE)
__asm__(".section .patchable, \"awx\"; .balign 4; .global main; main: mov w0, #0; ret");

#elif defined(MAIN_IS_DATA)
__asm__(".data; .balign 4; .global main; main: .word 0xd65f03c0");
#endif
