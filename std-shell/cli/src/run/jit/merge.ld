/* For `ld -r`. Each list ends with a word of padding, so that an empty one has a section too. */
SECTIONS {
  /* gcc and clang give this two types, and the JIT linker takes only one section of the name. */
  .eh_frame 0 : { KEEP(*(.eh_frame)) }
  .data.jitport_init 0 : {
    jitport_init_start = .;
    KEEP(*(SORT_BY_INIT_PRIORITY(.init_array.*))) KEEP(*(.init_array))
    jitport_init_end = .;
    QUAD(0)
  }
  .data.jitport_fini 0 : {
    jitport_fini_start = .;
    KEEP(*(SORT_BY_INIT_PRIORITY(.fini_array.*))) KEEP(*(.fini_array))
    jitport_fini_end = .;
    QUAD(0)
  }
}
