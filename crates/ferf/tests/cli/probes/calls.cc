// Makes known numbers of calls: in threads, in a child, recursive, and left by longjmp or an exception.
#include <pthread.h>
#include <setjmp.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noipa))

volatile int sink;
static jmp_buf escape;

APART void nap(int milliseconds) { usleep(milliseconds * 1000); sink = 0; }
APART int descend(int depth) { if (depth) sink = descend(depth - 1); return depth; }
APART void jumpy(int n) { if (n % 2) longjmp(escape, 1); sink = n; }
APART void tail(int n) { nap(n); }
APART void outward(int microseconds) { usleep(microseconds); }
APART void busy(int n) { sink = n; }

#ifdef __cplusplus
namespace shop {
struct Base { int code = 9; };
struct Till : Base {
    APART void ring(const int &price) { if (price % 4 == 0) throw price; sink = price; }
    APART void ring(long) { sink = 1; }
};
}
#endif

APART void *worker(void *unused)
{
    for (int i = 0; i < 5; i++)
        descend(99);
    return unused;
}

int main(int count, char **words)
{
    for (int i = 0; count > 1 && i < 20000; i++)
        busy(i);
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        pthread_create(&threads[i], 0, worker, 0);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], 0);
    if (!fork())
        _exit(descend(0));
    wait(0);
    for (volatile int i = 0; i < 10; i++)
        if (!setjmp(escape))
            jumpy(i);
    tail(20);
    nap(2);
    outward(3000);
#ifdef __cplusplus
    shop::Till till;
    for (int price = 1; price <= 8; price++)
        try { till.ring(price); } catch (int) {}
    till.ring(1L);
#endif
    return 0;
}
