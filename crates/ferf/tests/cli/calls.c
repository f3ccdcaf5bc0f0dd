// A call tree in which no two siblings weigh the same, with recursion and an inlined loop.
#define KEEP __attribute__((noipa))
static volatile unsigned long sink;

static inline __attribute__((always_inline)) void count_down(unsigned long n) {
    while (n--)
        sink += n;
}

KEEP void light(unsigned long n) { count_down(n); }
KEEP void heavy(unsigned long n) { while (n--) sink += n; }

KEEP void recurse(int depth, unsigned long n) {
    if (depth)
        recurse(depth - 1, n);
    else
        heavy(n);
    sink++;
}

KEEP void middle(unsigned long n) { heavy(8 * n); recurse(3, 4 * n); sink++; }
KEEP void outer(unsigned long n) { light(2 * n); middle(n); sink++; }

int main(void) {
    for (int i = 0; i < 20; i++)
        outer(1000000);
}
