// Makes known system calls. Its argument names the job.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static char *self;

// A copy, whose page is surely in memory.
static char *text(const char *literal) {
    static char copy[64];
    return strcpy(copy, literal);
}

// Descriptor 40 survives an exec, and 50 does not.
static void open_data(void) {
    dup2(open(text("data"), O_RDWR | O_CREAT, 0600), 40);
    fcntl(40, F_DUPFD_CLOEXEC, 50);
}

static void ignore(int signal) {}

__attribute__((noinline)) static void flags(void) {
    static char slashes[5000];
    int word = 0;
    socklen_t size = sizeof word;
    open(text("a \"quoted\"\033[2J name"), O_RDWR | O_CREAT | O_TRUNC, 0640);
    open_data();
    ftruncate(40, 0);
    lseek(40, -1, SEEK_END);
    mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, 50, 0);
    close(40);
    fsync(40);
    getsockopt(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), SOL_SOCKET, SO_TYPE, &word, &size);
    signal(SIGUSR1, ignore);
    kill(getpid(), SIGUSR1);
    syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1L, 0L, 0L, 0L);
    dup2(open(text("/usr"), O_PATH), 60);
    fchdir(openat(60, text("bin"), O_DIRECTORY));
    // A path across two pages that this process has not touched.
    pwrite(50, "/untouched", 11, 4090);
    chdir((char *) mmap(0, 8192, PROT_READ, MAP_PRIVATE, 50, 0) + 4090);
    chdir(memset(slashes, '/', 4095));
    chdir(memset(slashes, '/', 4096));
    if (!getenv("KNOWN_CALLS_ONLY")) syscall(999, 7L, 0L, 0L, 0L, 0L, 0L);
}

static void *work(void *unused) {
    for (int i = 0; i < 100; i++) getppid();
    fsync(40);
    return 0;
}

static volatile int is_made;

static void *replace(void *unused) {
    // An exec kills the creator, which would then miss the last call of pthread_create.
    while (!is_made);
    execl(self, self, "replaced", (char *) 0);
    return 0;
}

static void family(void) {
    pthread_t threads[4];
    open_data();
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], 0, work, 0);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], 0);
    if (fork() == 0) {
        pthread_create(&threads[0], 0, replace, 0);
        is_made = 1;
        pthread_join(threads[0], 0);
    }
    wait(0);
}

// Moves between CPUs, so that a call's neighbours lie in other rings.
static void seek(void) {
    cpu_set_t set;
    open_data();
    for (int i = 1; i <= 200000; i++) {
        lseek(40, i, SEEK_SET);
        if (i % 500) continue;
        CPU_ZERO(&set);
        CPU_SET(i / 500 % 2, &set);
        sched_setaffinity(0, sizeof set, &set);
    }
}

int main(int count, char **words) {
    char *job = words[1], byte;
    self = words[0];
    if (!strcmp(job, "flags")) flags();
    if (!strcmp(job, "family")) family();
    if (!strcmp(job, "seek")) seek();
    if (!strcmp(job, "sleep")) usleep(50000);
    if (!strcmp(job, "replaced")) fdatasync(50), fdatasync(40);
    while (!strcmp(job, "loop")) getppid(), usleep(1000);
    if (!strcmp(job, "serve")) {
        open_data();
        write(1, "\n", 1);
        read(0, &byte, 1);
        fchmodat(AT_FDCWD, text("served"), 0600, 0);
        fdatasync(40);
    }
    return 0;
}
