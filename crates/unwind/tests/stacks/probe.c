/* Writes real registers and stacks to "samples", each with libgcc's backtrace.
 * On x86 every instruction of the workload is a sample; elsewhere only each probe() is. */
#define _GNU_SOURCE
#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>
#include <unwind.h>

#define KEEP __attribute__((noipa))
#define FOUR(x) x x x x
#ifdef BOTH_SECTIONS
asm(".cfi_sections .eh_frame, .debug_frame");
#endif

extern void *__libc_stack_end;
static FILE *samples;
static char *stack_top;
static volatile long sink;

static void put(uint64_t value)
{
	for (int shift = 0; shift < 64; shift += 8)
		fputc_unlocked(value >> shift, samples);
}

/* glibc's backtrace() would guess by frame pointer on i386 where libgcc stops. */
static unsigned long frames[64];
static int count;

static _Unwind_Reason_Code add_frame(struct _Unwind_Context *context, void *unused)
{
	frames[count] = _Unwind_GetIP(context);
	return frames[count] && ++count < 64 ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static void capture(int signal, siginfo_t *info, void *context)
{
	mcontext_t *m = &((ucontext_t *)context)->uc_mcontext;
	unsigned long regs[34] = { 0 }, sp; /* in perf's order */
#if defined __x86_64__
	int order[] = { REG_RAX, REG_RBX, REG_RCX, REG_RDX, REG_RSI, REG_RDI, REG_RBP, REG_RSP, REG_RIP };
	for (int i = 0; i < 9; i++)
		regs[i] = m->gregs[order[i]];
	memcpy(regs + 16, m->gregs + REG_R8, 64);
	sp = regs[7];
#elif defined __i386__
	int order[] = { REG_EAX, REG_EBX, REG_ECX, REG_EDX, REG_ESI, REG_EDI, REG_EBP, REG_ESP, REG_EIP };
	for (int i = 0; i < 9; i++)
		regs[i] = m->gregs[order[i]];
	sp = regs[7];
#elif defined __aarch64__
	memcpy(regs, m->regs, 31 * 8);
	regs[32] = m->pc, sp = regs[31] = m->sp;
#elif defined __arm__
	memcpy(regs, &m->arm_r0, 16 * 4);
	sp = m->arm_sp;
#elif defined __s390x__
	memcpy(regs, m->gregs, 16 * 8);
	regs[33] = m->psw.addr, sp = regs[15];
#endif
	int first = 2; /* past this handler and its trampoline */
	count = 0;
	_Unwind_Backtrace(add_frame, 0);
	for (int i = 0; i < 34; i++)
		put(regs[i]);
	put(count - first);
	for (int i = first; i < count; i++)
		put(frames[i]);
	put(stack_top - (char *)sp);
	fwrite_unlocked((char *)sp, 1, stack_top - (char *)sp, samples);
}

/* Sets x86's trap flag, which is clear at the start of a signal handler. */
#if defined __x86_64__ || defined __i386__
#define FLAGS(name, value) \
	asm(".text; " #name ": .cfi_startproc; push $" #value "; .cfi_adjust_cfa_offset " WORD \
	    "; popf; .cfi_adjust_cfa_offset -" WORD "; ret; .cfi_endproc"); \
	__attribute__((visibility("hidden"))) void name(void);
#ifdef __i386__
#define WORD "4"
#else
#define WORD "8"
#endif
FLAGS(step_1, 256)
FLAGS(step_0, 0)
#define step(on) step_##on()
#define probe() sink++
#else
#define step(on)
#define probe() raise(SIGTRAP)
#endif

KEEP void leaf(void *memory) { probe(); sink++; }

KEEP void realigned(int size)
{
	_Alignas(64) char aligned[64];
	leaf(aligned);
	leaf(alloca(size));
	sink++;
}

KEEP long recurse(long depth, long a, long b, long c)
{
	if (depth)
		return recurse(depth - 1, b, c, a) * a + b * c + depth;
	realigned(40);
	return sink;
}

/* Arguments on the stack give this function hundreds of rows. */
KEEP void many(int a, int b, int c, int d, int e, int f, int g, int h) { probe(); sink++; }
KEEP void long_function(void) { FOUR(FOUR(FOUR(many(1, 2, 3, 4, 5, 6, 7, 8);))) sink++; }

KEEP int compare(const void *a, const void *b) { probe(); return *(char *)a - *(char *)b; }
KEEP void handler(int signal) { step(1); leaf(0); sink++; }
KEEP void handler_with_info(int signal, siginfo_t *info, void *context) { step(1); raise(SIGUSR1); sink++; }

KEEP void work(void)
{
	struct timespec now;
	char letters[] = "cab";
	step(1);
	recurse(3, 5, 6, 7);
	long_function();
	qsort(letters, 3, 1, compare); /* through the PLT and the lazy resolver */
	clock_gettime(CLOCK_MONOTONIC, &now); /* through the vDSO */
	raise(SIGUSR2);
	step(0);
	sink++;
}

KEEP void *thread(void *unused)
{
	pthread_attr_t attributes;
	void *base;
	size_t size;
	pthread_getattr_np(pthread_self(), &attributes);
	pthread_attr_getstack(&attributes, &base, &size);
	stack_top = (char *)base + size;
	step(1);
	recurse(1, 2, 3, 4);
	step(0);
	return 0;
}

KEEP static void begin(void)
{
	_Unwind_Backtrace(add_frame, 0); /* binds its symbols */
	samples = fopen("samples", "w");
	stack_top = (char *)__libc_stack_end + 256;
	sigaction(SIGTRAP, &(struct sigaction){ .sa_sigaction = capture, .sa_flags = SA_SIGINFO }, 0);
	step(1);
	leaf(0);
	step(0);
	sink++;
}

/* The loader runs this from its own entry code. A static program cannot take a backtrace so soon. */
static void early(void) { if (getauxval(AT_BASE)) begin(); }
__attribute__((section(".preinit_array"), used)) static void (*early_pointer)(void) = early;

int main(void)
{
	pthread_t id;
	if (!samples)
		begin();
	signal(SIGUSR1, handler);
	sigaction(SIGUSR2, &(struct sigaction){ .sa_sigaction = handler_with_info, .sa_flags = SA_SIGINFO }, 0);
	work();
	pthread_create(&id, 0, thread, 0);
	pthread_join(id, 0);

	char line[4096];
	unsigned long start, end;
	FILE *maps = fopen("/proc/self/maps", "r"), *copy = fopen("maps", "w");
	while (fgets(line, sizeof line, maps)) {
		fputs(line, copy);
		if (strstr(line, "[vdso]") && sscanf(line, "%lx-%lx", &start, &end) == 2)
			fwrite((void *)start, 1, end - start, fopen("[vdso]", "w"));
	}
	return 0;
}
