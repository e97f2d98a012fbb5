/* A row of the table that the tests write to jobs.h. */
struct job {
    const char *name;
    int (*run)(void **);
    void (*reset)(void *);
    int runs, inputs, buffers;
    size_t *sizes; /* of the arena, the inputs and the outputs */
};
