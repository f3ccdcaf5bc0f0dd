/* deep MILLISECONDS: works under 400 frames of 600 bytes, again and again, for this much CPU time. */
#include <stdlib.h>
#include <time.h>

__attribute__((noipa)) void work(void) {
    for (volatile int i = 0; i < 200000; i++);
}

__attribute__((noipa)) int descend(int frames) {
    volatile char room[600];
    room[0] = frames;
    if (frames > 1) descend(frames - 1); else work();
    return room[0];
}

int main(int count, char **words) {
    long limit = count > 1 ? atol(words[1]) : 1000;
    while (clock() / (CLOCKS_PER_SEC / 1000) < limit) descend(400);
    return 0;
}
