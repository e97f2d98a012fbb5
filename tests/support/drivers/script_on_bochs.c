/* Follows the script at the address SCRIPT, on an x86-64 with no firmware and no system. */
#include "script.h"

#define PAGE_TABLES ((uint64_t *)0x200000) /* boot.s maps each page of 1 GiB to itself */

static void protect(char *start, int64_t bytes, int access) {
    for (uintptr_t page = (uintptr_t)start; page < (uintptr_t)start + bytes; page += 4096) {
        PAGE_TABLES[page / 4096] = page | access;
        __asm__ volatile("invlpg (%0)" : : "r"(page) : "memory");
    }
}

void start(void) { follow((int64_t *)SCRIPT); }
