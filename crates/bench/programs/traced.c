// Two functions to trace. Any argument chooses the second.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int order(const void *a, const void *b) { return strcmp(a, b); }

// Formats, sorts and parses numbers, in the C library.
__attribute__((noipa)) long branchy(void) {
    static char words[100][24];
    long sum = 0;
    for (int i = 0; i < 100; i++) snprintf(words[i], sizeof *words, "%d.%x", rand() % 100000, i);
    qsort(words, 100, sizeof *words, order);
    for (int i = 0; i < 100; i++) sum += strtol(words[i], 0, 10);
    return sum;
}

__attribute__((noipa)) static int dot(const int *a, const int *b, int n) {
    int sum = 0;
    for (int i = 0; i < n; i++) sum += a[i] * b[i];
    return sum;
}

// Multiplies two matrices.
__attribute__((noipa)) long loops(void) {
    static int a[16][100], b[16][100];
    long sum = 0;
    for (int i = 0; i < 16; i++)
        for (int j = 0; j < 16; j++) sum += dot(a[i], b[j], 100);
    return sum;
}

int main(int argc, char **argv) { return (argc > 1 ? loops() : branchy()) < 0; }
