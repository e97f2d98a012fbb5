/* Follows the script that fences.py put at the start of a block of memory. Needs no libc. */
#include <stdint.h>

enum { END, PROTECT, ADDRESS, COUNT, CALL };
typedef int32_t kernel(int64_t *parameters, int64_t *bases, int64_t begin, int64_t end, void *local);

#include "kernels.h"

/* `access` is 0 for none, 1 for reading and 3 for writing too. */
static void protect(char *start, int64_t bytes, int access);

static void follow(int64_t *script) {
    char *memory = (char *)script + script[0];
    int64_t bases[256];
    /* A step is its kind, its number of operands, and those. */
    for (int64_t *step = script + 1; step[0] != END; step += 2 + step[1]) {
        int64_t *x = step + 2;
        switch (step[0]) {
        case PROTECT: protect(memory + x[0], x[1], x[2]); break;
        case ADDRESS: bases[x[0]] = (uintptr_t)(memory + x[1]); break;
        case COUNT: bases[x[0]] = x[1]; break;
        case CALL: x[0] = kernels[x[1]](x + 5, bases, x[2], x[3], memory + x[4]); break;
        }
    }
}
