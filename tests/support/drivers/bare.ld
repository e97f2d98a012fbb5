/* FLASH, RAM and RAM_BYTES come from the command line. Nothing has initial values in RAM. */
SECTIONS {
    . = VECTORS;
    .vectors : { KEEP(*(.vectors)) }
    . = MAX(., FLASH);
    .text : { *(.text*) *(.rodata* .srodata*) }
    .ARM.exidx : { *(.ARM.exidx*) }
    .data : { *(.data* .sdata*) }
    . = RAM;
    .bss : { heap_start = .; . += RAM_BYTES - 16K; stack_limit = .; . += 16K; stack_top = .; }
}
