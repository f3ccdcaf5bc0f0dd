// Prints the address of every instruction that a program executes, by the plainest use of ptrace.
// Usage: plain_stepper OUTPUT FUNCTION PROGRAM... With a FUNCTION other than 0, only its first call is printed.
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

int main(int argc, char **argv) {
    unsigned long function = strtoul(argv[2], 0, 16), frame = -1;
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    int pid = fork(), status, signal = 0;
    if (!pid) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        return execvp(argv[3], argv + 3);
    }
    FILE *out = fopen(argv[1], "w");
    struct user_regs_struct now;
    waitpid(pid, &status, 0);
    ptrace(PTRACE_SETOPTIONS, pid, 0, PTRACE_O_TRACEEXEC | PTRACE_O_EXITKILL);
    ptrace(PTRACE_GETREGS, pid, 0, &now);
    if (function) {
        long word = ptrace(PTRACE_PEEKTEXT, pid, function, 0);
        ptrace(PTRACE_POKETEXT, pid, function, (word & ~0xffL) | 0xcc);
        ptrace(PTRACE_CONT, pid, 0, 0);
        waitpid(pid, &status, 0);
        ptrace(PTRACE_POKETEXT, pid, function, word);
        ptrace(PTRACE_GETREGS, pid, 0, &now);
        now.rip = function;
        frame = now.rsp;
        ptrace(PTRACE_SETREGS, pid, 0, &now);
    }
    while (now.rsp <= frame) {
        unsigned long before = now.rip;
        siginfo_t info;
        ptrace(PTRACE_SINGLESTEP, pid, 0, signal);
        waitpid(pid, &status, 0);
        if (WIFEXITED(status)) fprintf(out, "%lx\n", before);
        if (!WIFSTOPPED(status)) break;
        signal = 0;
        if (status >> 16) continue;
        ptrace(PTRACE_GETREGS, pid, 0, &now);
        ptrace(PTRACE_GETSIGINFO, pid, 0, &info);
        int is_trap = info.si_signo == SIGTRAP, enters_handler = is_trap && info.si_code == SIGTRAP;
        if (!is_trap || info.si_code == SI_KERNEL) signal = info.si_signo;
        // A string instruction stays where it is until its last repetition.
        if (is_trap && !enters_handler && now.rip != before) fprintf(out, "%lx\n", before);
    }
    return fclose(out);
}
