/* Runs exported models from stdin to stdout. Each buffer starts or ends at a forbidden page. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "job.h"
#include "jobs.h"

static void *fenced(size_t size, int at_end) {
    size_t page = getpagesize(), span = (size + page - 1) / page * page;
    char *start = (char *)mmap(0, span + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0) + page;
    if (span && mprotect(start, span, PROT_READ | PROT_WRITE)) abort();
    memset(start, 0xff, span); /* NaN, so that reading what nothing wrote shows */
    return start + (at_end ? span - size : 0);
}

int main(int argc, char **argv) {
    for (struct job *job = jobs; job < jobs + sizeof jobs / sizeof *jobs; job++) {
        void *buffers[job->buffers];
        fprintf(stderr, "%s\n", job->name);
        for (int i = 0; i < job->buffers; i++)
            buffers[i] = fenced(job->sizes[i], !strcmp(argv[1], "end"));
        if (job->reset) job->reset(buffers[0]);
        for (int run = 0; run < job->runs; run++) {
            for (int i = 1; i <= job->inputs; i++)
                if (fread(buffers[i], 1, job->sizes[i], stdin) != job->sizes[i]) return 2;
            if (job->run(buffers)) return 3;
            for (int i = 1 + job->inputs; i < job->buffers; i++)
                fwrite(buffers[i], 1, job->sizes[i], stdout);
        }
    }
    return 0;
}
