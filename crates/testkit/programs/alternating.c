/* alternating MILLISECONDS [A B [THREADS]]: two callers take turns above one frame of 200 KB, for A and B
 * microseconds (1000 each by default), with the same addresses and stack pointer. Link with -pthread.
 *
 * Only the leaf tells them apart: work_a is always under caller_a, and work_b under caller_b. */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

static long limit = 1000, turn_a = 1000, turn_b = 1000;

static inline __attribute__((always_inline)) long microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static inline __attribute__((always_inline)) void spin(long turn) {
    long end = microseconds(CLOCK_MONOTONIC) + turn;
    while (microseconds(CLOCK_MONOTONIC) < end) for (volatile int i = 0; i < 200; i++);
}

__attribute__((noipa)) void work_a(void) { spin(turn_a); }
__attribute__((noipa)) void work_b(void) { spin(turn_b); }

__attribute__((noipa)) int huge(void (*work)(void)) {
    volatile char room[200 << 10];
    room[0] = 1;
    work();
    return room[0];
}

__attribute__((noipa)) int caller_a(void) { return huge(work_a) + 1; }
__attribute__((noipa)) int caller_b(void) { return huge(work_b) + 2; }

__attribute__((noipa)) void *take_turns(void *unused) {
    while (microseconds(CLOCK_THREAD_CPUTIME_ID) / 1000 < limit) {
        caller_a();
        caller_b();
    }
    return unused;
}

int main(int count, char **words) {
    pthread_t others[64];
    if (count > 1) limit = atol(words[1]);
    if (count > 3) turn_a = atol(words[2]), turn_b = atol(words[3]);
    int more = count > 4 ? (atoi(words[4]) - 1) & 63 : 0;
    for (int i = 0; i < more; i++) pthread_create(&others[i], 0, take_turns, 0);
    take_turns(0);
    for (int i = 0; i < more; i++) pthread_join(others[i], 0);
    return 0;
}
