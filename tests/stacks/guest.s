# A boot sector that keeps changing a word in each page from 64 KiB to 576 KiB.
        .code16
again:  mov $0x1000, %ax
page:   mov %ax, %ds
        incl 0
        add $0x100, %ax
        cmp $0x9000, %ax
        jne page
        jmp again
        .org 510
        .word 0xaa55
