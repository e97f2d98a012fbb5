/* Follows the script in a file, and leaves the results in that file. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "script.h"

static void protect(char *start, int64_t bytes, int access) {
    if (bytes && mprotect(start, bytes, access)) abort();
}

int main(int argc, char **argv) {
    int file = open(argv[1], O_RDWR);
    follow(mmap(0, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    return 0;
}
