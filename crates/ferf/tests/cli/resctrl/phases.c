// Computes, streams through memory and computes again, on CPU 0. It tells the model of resctrl what it moves.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <time.h>

static volatile char memory[1 << 22];

static long cpu_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

__attribute__((noinline)) void compute(void) {
    for (volatile int i = 0; i < 1000000; i++) {}
}

__attribute__((noinline)) void stream(void) {
    for (unsigned i = 0; i < sizeof memory; i += 2) memory[i]++;
}

int main(int argc, char **argv) {
    cpu_set_t first = {0};
    CPU_SET(0, &first);
    int traffic = open(argv[argc - 1], O_WRONLY);
    if (sched_setaffinity(0, sizeof first, &first) || traffic < 0) return 1;
    for (int phase = 0; phase < 3; phase++)
        for (long end = cpu_ms() + 200; cpu_ms() < end;) {
            if (phase == 1) stream(); else compute();
            dprintf(traffic, phase == 1 ? "1 8000000 6000000 4194304" : "1 1000 1000 65536");
        }
}
