/* Works for 30 ms and sleeps for 70 ms, as often as the argument says (10 times by default).
 *
 * It then prints the nanoseconds that `work` and `rest` really took, and the CPU time of `work`. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static long long now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

__attribute__((noipa)) void work(long long until) {
    while (now(CLOCK_MONOTONIC) < until)
        for (volatile int i = 0; i < 10000; i++);
}

__attribute__((noipa)) void rest(void) {
    struct timespec left = {0, 70000000};
    while (nanosleep(&left, &left));
}

int main(int count, char **words) {
    long long worked = 0, rested = 0, cpu = now(CLOCK_THREAD_CPUTIME_ID);
    for (int rounds = count > 1 ? atoi(words[1]) : 10; rounds > 0; rounds--) {
        long long start = now(CLOCK_MONOTONIC);
        work(start + 30000000);
        long long middle = now(CLOCK_MONOTONIC);
        rest();
        worked += middle - start;
        rested += now(CLOCK_MONOTONIC) - middle;
    }
    printf("%lld %lld %lld\n", worked, rested, now(CLOCK_THREAD_CPUTIME_ID) - cpu);
    return 0;
}
