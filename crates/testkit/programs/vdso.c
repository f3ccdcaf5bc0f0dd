/* vdso MILLISECONDS: reads the clock, which the vDSO does, for this much CPU time. */
#include <stdlib.h>
#include <time.h>

__attribute__((noipa)) void work(void) {
    struct timespec now;
    for (int i = 0; i < 10000; i++) clock_gettime(CLOCK_MONOTONIC, &now);
}

int main(int count, char **words) {
    long limit = count > 1 ? atol(words[1]) : 1000;
    while (clock() / (CLOCKS_PER_SEC / 1000) < limit) work();
    return 0;
}
