/* registers [ROUNDS]: `hold` spins with known values in two registers. The first, its argument, is 0x1000 for
 * three quarters of the time and 0x40 for the rest. */
#include <stdlib.h>

#if defined(__x86_64__)
#define FIRST "rdi"
#define SECOND "r13"
#else
#define FIRST "x0"
#define SECOND "x19"
#endif

__attribute__((noipa)) void hold(unsigned long size) {
    register unsigned long first __asm__(FIRST) = size;
    register unsigned long second __asm__(SECOND) = 0x1122334455667788;
    for (volatile long i = 0; i < 3000000; i++) __asm__ volatile("" : "+r"(first), "+r"(second));
}

int main(int count, char **words) {
    for (int round = count > 1 ? atoi(words[1]) : 40; round > 0; round--) hold(round % 4 ? 0x1000 : 0x40);
    return 0;
}
