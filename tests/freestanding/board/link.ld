/* QEMU puts a device tree in the first 2 MiB of RAM. Each part with its own access starts a page. */
ENTRY(_start)
SECTIONS {
  . = 0x40200000;
  .text : { CODE = .; KEEP(*(.text.boot)) *(.text .text.*) }
  .rodata : ALIGN(4K) { CONSTANTS = .; *(.rodata .rodata.*) }
  .data : ALIGN(4K) { VARIABLES = .; *(.data .data.*) }
  .bss : ALIGN(16) { ZEROS = .; *(.bss .bss.*) }
  STACKS = ALIGN(4K);
}
