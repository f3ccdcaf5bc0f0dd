/* A small x86-64 runtime. It runs `first` and then `second` at one address, moves `second`, and forks.
 * Each phase has the thread name of the function that runs, so that every sample can be checked.
 * Its argument has: d for a dump, t for ticks in it, m for a perf map, w to print a line and wait at the end. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

/* Makes a frame with no record, parks %rbp in %rdx, and counts down in %ebp. */
static const unsigned char code[] = { 0x48, 0x83, 0xec, 0x18, 0x48, 0x89, 0xea, 0xbd, 0xa0, 0x86, 0x01, 0x00,
	0xff, 0xcd, 0x75, 0xfc, 0x48, 0x89, 0xd5, 0x48, 0x83, 0xc4, 0x18, 0xc3 };
enum { LOOP = 12 };
/* A CIE, and an FDE that reaches back over it and the code. */
static const unsigned char eh_frame[] = { 20, 0, 0, 0, 0, 0, 0, 0, 1, 'z', 'R', 0, 1, 0x78, 16, 1, 0x1b, 0x0c, 7, 8,
	0x90, 1, 0, 0, 28, 0, 0, 0, 28, 0, 0, 0, -56, -1, -1, -1, sizeof code, 0, 0, 0, 0, 0x44, 0x0e, 32,
	0x43, 0x09, 6, 1, 0x50, 0x0e, 8, 0x08, 6, 0, 0, 0, 0, 0, 0, 0 };

static FILE *dump, *map;
static int has_ticks;

#define PUT(type, ...) fwrite((type[]){ __VA_ARGS__ }, sizeof((type[]){ __VA_ARGS__ }), 1, dump)

static void begin(uint32_t kind, uint32_t size)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	PUT(uint32_t, kind, size + 16);
	PUT(uint64_t, has_ticks ? __rdtsc() : now.tv_sec * 1000000000ull + now.tv_nsec);
}

static void announce(char *at, const char *name, uint64_t index, uint32_t line)
{
	memcpy(at, code, sizeof code);
	if (map)
		fprintf(map, "%lx %zx %s\n", (long)at, sizeof code, name), fflush(map);
	if (!dump)
		return;
	begin(2, 16 + 16 + 9 + 16 + 2);
	PUT(uint64_t, (long)at, 2, (long)at), PUT(uint32_t, 1, 0), fwrite("game.src", 9, 1, dump);
	PUT(uint64_t, (long)at + LOOP), PUT(uint32_t, line, 0), fwrite("\xff", 2, 1, dump);
	begin(4, 24 + sizeof eh_frame);
	PUT(uint64_t, sizeof eh_frame, 0, 0), fwrite(eh_frame, sizeof eh_frame, 1, dump);
	begin(0, 40 + strlen(name) + 1 + sizeof code);
	PUT(uint32_t, getpid(), getpid()), PUT(uint64_t, (long)at, (long)at, sizeof code, index);
	fwrite(name, strlen(name) + 1, 1, dump), fwrite(code, sizeof code, 1, dump);
}

__attribute__((noipa)) static void run(char *at, const char *phase)
{
	prctl(PR_SET_NAME, phase);
	usleep(2000);
	for (clock_t end = clock() + (map ? 400000 : 60000); clock() < end;)
		((void (*)(void))at)();
}

int main(int count, char **words)
{
	char name[64], *memory = mmap(0, 4096, 7, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	has_ticks = !!strchr(words[1], 't');
	if (strchr(words[1], 'm'))
		sprintf(name, "/tmp/perf-%d.map", getpid()), map = fopen(name, "w");
	if (strchr(words[1], 'd')) {
		sprintf(name, "jit-%d.dump", getpid()), dump = fopen(name, "w+");
		mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0);
		PUT(uint32_t, 0x4a695444, 1, 40, 62, 0, getpid()), PUT(uint64_t, 0, has_ticks);
	}
	announce(memory + 512, "alone", 1, 10);
	run(memory + 512, "alone");
	announce(memory, "first", 2, 20);
	run(memory, "first");
	announce(memory, "second", 3, 30);
	run(memory, "second");
	if (dump) {
		memcpy(memory + 256, code, sizeof code);
		begin(1, 48);
		PUT(uint32_t, getpid(), getpid());
		PUT(uint64_t, (long)memory + 256, (long)memory, (long)memory + 256, sizeof code, 3);
		if (!fork())
			run(memory + 256, "second-child"), _exit(0);
		/* The child's code stays as it was. */
		announce(memory + 256, "third", 4, 40);
		run(memory + 256, "third");
		wait(0);
		fflush(dump); /* only now, as real runtimes do */
	}
	if (strchr(words[1], 'w'))
		for (printf("%d\n", getpid()), fflush(stdout);;)
			run(memory + 512, "alone");
}
