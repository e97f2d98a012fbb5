/* Runs exported models from the file "in" to the file "out", on a Cortex-M or 32-bit RISC-V core.
 * It needs no C library. The depth that each job's stack reached goes to the file "stack".
 */
#include <stddef.h>
#include <stdint.h>

#include "job.h"
#include "jobs.h"

extern unsigned char heap_start[], stack_limit[], stack_top[];

enum { OPEN = 0x01, WRITE = 0x05, READ = 0x06, EXIT = 0x20, FINISHED = 0x20026 };
enum { FENCE = 64, PAINT = 0xa5 };

/* A semihosting call, which qemu answers. */
static uintptr_t host(uintptr_t operation, uintptr_t a, uintptr_t b, uintptr_t c) {
    uintptr_t block[] = {a, b, c};
#ifdef __arm__
    register uintptr_t result __asm__("r0") = operation, *argument __asm__("r1") = block;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(argument) : "memory");
#else
    register uintptr_t result __asm__("a0") = operation, *argument __asm__("a1") = block;
    __asm__ volatile(".balign 16\n.option push\n.option norvc\n"
                     "slli x0, x0, 0x1f\nebreak\nsrai x0, x0, 7\n.option pop"
                     : "+r"(result) : "r"(argument) : "memory");
#endif
    return result;
}

static void finish(int status) { host(EXIT, FINISHED, status, 0); }

/* What a C library would supply. */
void *memset(void *target, int byte, size_t size) {
    while (size--) ((unsigned char *)target)[size] = byte;
    return target;
}
void *memcpy(void *target, const void *source, size_t size) {
    while (size--) ((unsigned char *)target)[size] = ((const unsigned char *)source)[size];
    return target;
}
#ifdef __arm__
void __aeabi_memcpy(void *, const void *, size_t) __attribute__((alias("memcpy")));
void __aeabi_memcpy4(void *, const void *, size_t) __attribute__((alias("memcpy")));
#endif
double sqrt(double x) {
    if (!(x > 0) || x == 2 * x) return x < 0 ? (x - x) / 0 : x;
    double root = x > 1 ? x : 1, last;
    do last = root, root = (root + x / root) / 2;
    while (root < last);
    return last;
}
float sqrtf(float x) { return sqrt(x); }

/* Gives the depth that the stack reached. */
static uint32_t run_job(struct job *job, uintptr_t in, uintptr_t out) {
    unsigned char *buffers[job->buffers], *next = heap_start;
    for (int i = 0; i < job->buffers; i++) {
        buffers[i] = (unsigned char *)((uintptr_t)(next + FENCE + 63) & ~63);
        if (i) buffers[i] += -job->sizes[i] & 63; /* a tensor is aligned only for its elements */
        next = buffers[i] + job->sizes[i];
    }
    if (next + FENCE > stack_limit) finish(5);
    for (uint32_t *word = (uint32_t *)heap_start; word < (uint32_t *)(next + FENCE); word++)
        *word = -1; /* NaN, so that reading what nothing wrote shows */
    unsigned char *top, *lowest = stack_limit;
#ifdef __arm__
    __asm__ volatile("mov %0, sp" : "=r"(top));
#else
    __asm__ volatile("mv %0, sp" : "=r"(top));
#endif
    for (volatile unsigned char *byte = lowest; byte < top; byte++) *byte = PAINT;
    if (job->reset) job->reset(buffers[0]);
    for (int run = 0; run < job->runs; run++) {
        for (int i = 1; i <= job->inputs; i++)
            if (host(READ, in, (uintptr_t)buffers[i], job->sizes[i])) finish(2);
        if (job->run((void **)buffers)) finish(3);
        for (int i = 1 + job->inputs; i < job->buffers; i++)
            host(WRITE, out, (uintptr_t)buffers[i], job->sizes[i]);
    }
    for (int i = 0; i < job->buffers; i++)
        for (int n = 0; n < FENCE; n++)
            if ((buffers[i][-1 - n] & buffers[i][job->sizes[i] + n]) != 0xff) finish(4);
    while (*lowest == PAINT) lowest++;
    return top - lowest;
}

void start(void) {
#ifdef __arm__
    *(volatile uint32_t *)0xe000ed88 = 0xf << 20; /* turns on any FPU and Helium */
#if __ARM_ARCH >= 7
    *(volatile uint32_t *)0xe000ed14 |= 1 << 19; /* and the loop instructions' cache */
#endif
#endif
    uintptr_t in = host(OPEN, (uintptr_t) "in", 1, 2), out = host(OPEN, (uintptr_t) "out", 5, 3);
    uintptr_t stack = host(OPEN, (uintptr_t) "stack", 5, 5);
    for (size_t n = 0; n < sizeof jobs / sizeof *jobs; n++) {
        uint32_t depth = run_job(jobs + n, in, out);
        host(WRITE, stack, (uintptr_t)&depth, sizeof depth);
    }
    finish(0);
}

#ifdef __arm__
static void fault(void) { finish(6); }
__attribute__((section(".vectors"), used)) static void *const vectors[] = {
    stack_top, start, fault, fault,
};
#else
__asm__(".global enter\nenter: la sp, stack_top\nj start");
#endif
