// Has a thread that, for each byte of its input, starts another like it and exits.
#include <pthread.h>
#include <unistd.h>

static void *relay(void *unused) {
    pthread_t heir;
    char byte;
    if (write(1, "\n", 1) != 1 || read(0, &byte, 1) != 1) _exit(0);
    pthread_create(&heir, 0, relay, 0);
    return unused;
}

int main(void) {
    pthread_t first;
    pthread_create(&first, 0, relay, 0);
    for (;;) pause();
}
