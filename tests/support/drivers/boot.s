# A ROM that takes an x86-64 from reset to `start`, with paging and AVX-512 on. There are no handlers,
# so any fault resets the machine, which brings it back to the breakpoint.
        .set TOP_TABLE, 0x1000
        .set DIRECTORY, 0x3000
        .set PAGE_TABLES, 0x200000      # the stack lies below them
        .set WRITABLE, 3

        .section .rom, "ax"
        .code16
rom:    xchg %bx, %bx                   # Bochs's breakpoint
        lgdtl %cs:table - rom
        mov $0x11, %eax                 # protected mode
        mov %eax, %cr0
        ljmpl $8, $flat

        .macro map entries, target, count
        mov $\entries, %edi
        mov $\target + WRITABLE, %eax
        mov $\count, %ecx
1:      mov %eax, (%edi)
        add $8, %edi
        add $4096, %eax
        loop 1b
        .endm

        .code32
flat:   mov $16, %eax
        mov %eax, %ds
        mov $0x400000, %eax             # Bochs hands out memory as it is touched, but has loaded
1:      mov (%eax), %ecx                # the image as though that would be in order
        add $4096, %eax
        cmp $1 << 30, %eax
        jb 1b
        map TOP_TABLE, TOP_TABLE+4096, 1
        map TOP_TABLE+4096, DIRECTORY, 1
        map DIRECTORY, PAGE_TABLES, 512
        map PAGE_TABLES, 0, 512*512
        mov $TOP_TABLE, %eax
        mov %eax, %cr3
        mov $0x40620, %eax              # PAE, OSFXSR, OSXMMEXCPT, OSXSAVE
        mov %eax, %cr4
        xor %edx, %edx
        xor %ecx, %ecx
        mov $0xe7, %eax                 # the x87, SSE, AVX and AVX-512 registers
        xsetbv
        mov $0xc0000080, %ecx
        mov $0x100, %eax                # long mode
        wrmsr
        mov $0x80010033, %eax           # paging, with read-only pages enforced
        mov %eax, %cr0
        ljmp $24, $long

        .code64
long:   lidt nothing
        mov $PAGE_TABLES, %rsp
        call start
        ud2

nothing: .skip 10
segments: .quad 0, 0xcf9b000000ffff, 0xcf93000000ffff, 0x209b0000000000
table:  .word 31
        .long segments

        .org 0xfff0
        .code16
        ljmp $0xf000, $0
        .org 0x10000
