// Does what is hard to follow. Its first argument chooses what.
#define _GNU_SOURCE
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef LOADS
#include <dlfcn.h>
#endif
#define APART __attribute__((noinline, noipa))

static sigjmp_buf back;
static volatile int caught;
static int channel[2];

static void count(int signal) { caught++; }
static void escape(int signal) { siglongjmp(back, 1); }
// It stops in time for a tracer so slow that the signals would leave the program no turn.
static void feed(int signal) { if ((caught += write(channel[1], "", 1)) > 50) alarm(0); }
static int order(const void *a, const void *b) { return *(int *)a - *(int *)b; }
APART int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
APART void leap(int n) { if (n) siglongjmp(back, 1); }

// Every condition after comparisons of edge values, and the branches that count down.
static void conditions(void) {
    static const long values[] = {0, 1, 3, -1, 1UL << 63};
    for (int i = 0; i < 25; i++)
        asm volatile(".irp c, o, no, b, ae, e, ne, be, a, s, ns, p, np, l, ge, le, g\n"
                     "cmp %0, %1; j\\c 1f; nop; 1: %{disp32%} j\\c 2f; nop; 2:\n.endr\n"
                     "mov $3, %%ecx; 3: nop; loop 3b; jrcxz 4f; nop; 4:"
                     : : "r"(values[i / 5]), "r"(values[i % 5]) : "rcx", "cc");
}

APART int variety(void) {
    int numbers[40];
    char text[300], *to = text;
    long size = sizeof text;
    conditions();
    asm volatile("rep stosb" : "+D"(to), "+c"(size) : "a"(0) : "memory");
    for (int i = 0; i < 40; i++) numbers[i] = i * 7919 % 101;
    qsort(numbers, 40, sizeof *numbers, order);
    snprintf(text, sizeof text, "%d %s %g", numbers[20], "text", fibonacci(8) / 7.0);
    signal(SIGUSR1, count), signal(SIGTRAP, count), signal(SIGSEGV, escape), signal(SIGUSR2, SIG_IGN);
    kill(getpid(), SIGUSR1), kill(getpid(), SIGUSR2);
    asm volatile("int3");
    if (!sigsetjmp(back, 1)) *(volatile int *)8 = 0;
    return strlen(text) + caught;
}

APART void *work(void *rounds) {
    for (long i = 0; i < (long)rounds; i++) caught = fibonacci(5), sched_yield();
    return 0;
}

static void *replace(void *self) { return (void *)(long)execl(self, self, "family", NULL); }

APART int interrupted(void) {
    char byte;
    struct timespec now;
    struct itimerval often = {{0, 5000}, {0, 5000}};
    signal(SIGTRAP, count), signal(SIGALRM, feed);
    asm volatile("int3; int3");
    if (pipe(channel) || caught != 2) return 1;
    setitimer(ITIMER_REAL, &often, 0);
    for (int i = 0; i < 3; i++) if (read(channel[0], &byte, 1) != 1) return 1;
    for (int i = 0; i < 3000; i++) asm volatile("nop; nop");
    signal(SIGALRM, SIG_IGN);
    return clock_gettime(CLOCK_MONOTONIC, &now);
}

// Turns two nops just ahead into a jump over the next branch.
APART int patch(void) {
    mprotect((void *)((long)patch & -4096), 8192, PROT_READ | PROT_WRITE | PROT_EXEC);
    asm volatile("movw $0x02eb, 1f(%rip); 1: nop; nop; jz 2f; 2:");
    return getpid() < 0;
}

#ifdef LOADS
APART int load(void) {
    double (*cube_root)(double) = dlsym(dlopen("libm.so.6", RTLD_LAZY), "cbrt");
    return cube_root(27.5);
}
#endif

int main(int argc, char **argv) {
    pthread_t threads[3];
    switch (argv[1][0]) {
    case 'v': return variety();
    case 'e': return execl(argv[0], argv[0], "variety", NULL);
    case 'i': return interrupted();
    case 'p': return patch();
    case 'r': return pthread_create(threads, 0, replace, argv[0]) || pause();
    case 'w': return puts("ready") < 0 || fflush(stdout) || pause();
    case 'j':
        for (volatile int i = 0; i < 4; i++) if (!sigsetjmp(back, 0)) leap(i % 2);
        return 0;
    case 'f':
        if (!fork()) return work((void *)4) != 0;
        for (long i = 0; i < 3; i++) pthread_create(threads + i, 0, work, (void *)i + 1);
        for (int i = 0; i < 3; i++) pthread_join(threads[i], 0);
        return wait(0) < 0;
#ifdef LOADS
    case 'l': return load();
#endif
    }
    abort();
}
