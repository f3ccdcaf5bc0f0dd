/* huge_frame MILLISECONDS: works under a frame of 200 KB, again and again, for this much CPU time. */
#include <stdlib.h>
#include <time.h>

__attribute__((noipa)) void work(void) {
    for (volatile int i = 0; i < 200000; i++);
}

__attribute__((noipa)) int huge(void) {
    volatile char room[200 << 10];
    room[0] = 1;
    work();
    return room[0];
}

__attribute__((noipa)) int caller(void) { return huge() + 1; }

int main(int count, char **words) {
    long limit = count > 1 ? atol(words[1]) : 1000;
    while (clock() / (CLOCKS_PER_SEC / 1000) < limit) caller();
    return 0;
}
