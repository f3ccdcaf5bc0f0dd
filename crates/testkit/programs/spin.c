/* spin STEPS [CPU...]: does the same work on each CPU in turn, or once where it is.
 * Three quarters of the work is under main > visit > long_way > work, and the rest under main > visit > work. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

static volatile long total;

__attribute__((noipa)) void work(long steps) {
    for (long step = 0; step < steps; step++) total += step;
}

/* The stores after the calls keep them from becoming jumps. */
__attribute__((noipa)) void long_way(long steps) {
    work(3 * steps);
    total = 0;
}

__attribute__((noipa)) void visit(long steps) {
    work(steps);
    long_way(steps);
    total = 0;
}

int main(int count, char **words) {
    long steps = count > 1 ? atol(words[1]) : 1000000;
    if (count < 3) visit(steps);
    for (char **cpu = words + 2; cpu < words + count; cpu++) {
        cpu_set_t only = {0};
        CPU_SET(atoi(*cpu), &only);
        if (sched_setaffinity(0, sizeof only, &only)) return perror(*cpu), 1;
        visit(steps);
    }
    return 0;
}
