// Passes known values through functions, lines and markers.
#define _SDT_HAS_SEMAPHORES 1
#include <sys/sdt.h>

#define APART __attribute__((noipa))

struct inner { short small; char name[8]; unsigned low : 3, high : 7; };
struct node { long id; struct inner in; const char *text; struct node *next; int row[4]; };

int counter = -77;
static volatile long zeroed[3];
volatile long sink;
unsigned short shop_sale_semaphore __attribute__((section(".probes")));

APART void use(long value) { sink = value; }

static inline __attribute__((always_inline)) void twice(int half)
{
    use(half);
    sink = half;
}

APART long work(struct node *node, int n, const char *text, int d, int e, int f, int g, int h, long last)
{
    long local = node->id * n;
    use(local);
    twice(n);
    twice(n);
    use(local); // LINE
    return local + last + *text + e + f + g + h;
}

APART void forgets(int gone, double real)
{
    use(1);
    use(2); // GONE
}

int main(void)
{
    struct node next = {41}, node = {7, {-3, "inner", 5, 99}, "deep", &next, {10, 20, 30, 40}};
    zeroed[2] = 123;
    long result = work(&node, -6, "hello", 4, 5, 6, 7, 8, 1000);
    forgets(1, 2.5);
    if (shop_sale_semaphore)
        STAP_PROBE4(shop, sale, result, node.in.small, 17, counter);
    return 0;
}
