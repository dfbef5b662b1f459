/* QEMU loads each part where it lies, and the rest of memory is zero. */
ENTRY(main)
SECTIONS {
  /* The first vectors: the stack, reset, and the two that any fault ends up at. */
  .vectors 0 : { LONG(0x20400000) LONG(main | 1) LONG(fault | 1) LONG(fault | 1) }
  .text 0x400 : { *(.text .text.*) }
  .rodata : { *(.rodata .rodata.*) }
  .data 0x20000000 : { *(.data .data.*) }
  .bss : { *(.bss .bss.*) }
  /DISCARD/ : { *(.ARM.exidx .ARM.exidx.*) }
}
EXTERN(fault)
