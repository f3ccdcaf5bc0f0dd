// Decodes a raw trace with libipt: `libipt list|count TRACE [IMAGE ADDRESS]...`.
// `list` prints each instruction's address, and `count` their number, from the faster block decoder.
#include <fcntl.h>
#include <intel-pt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int list(struct pt_config *config, struct pt_image *image) {
    struct pt_insn_decoder *decoder = pt_insn_alloc_decoder(config);
    pt_insn_set_image(decoder, image);
    int status = pt_insn_sync_forward(decoder);
    while (status >= 0) {
        struct pt_event event;
        struct pt_insn instruction = {0};
        if (status & pts_event_pending) {
            status = pt_insn_event(decoder, &event, sizeof event);
            continue;
        }
        status = pt_insn_next(decoder, &instruction, sizeof instruction);
        if (instruction.iclass != 0)
            printf("%llx\n", (unsigned long long)instruction.ip);
    }
    return status;
}

static int count(struct pt_config *config, struct pt_image *image) {
    struct pt_block_decoder *decoder = pt_blk_alloc_decoder(config);
    pt_blk_set_image(decoder, image);
    unsigned long long total = 0;
    int status = pt_blk_sync_forward(decoder);
    while (status >= 0) {
        struct pt_event event;
        struct pt_block block;
        if (status & pts_event_pending) {
            status = pt_blk_event(decoder, &event, sizeof event);
            continue;
        }
        block.ninsn = 0;
        status = pt_blk_next(decoder, &block, sizeof block);
        total += block.ninsn;
    }
    printf("instructions: %llu\n", total);
    return status;
}

int main(int argc, char **argv) {
    if (argc < 5)
        return 2;
    int trace = open(argv[2], O_RDONLY);
    off_t size = lseek(trace, 0, SEEK_END);
    struct pt_config config;
    pt_config_init(&config);
    config.begin = mmap(NULL, size, PROT_READ, MAP_PRIVATE, trace, 0);
    config.end = config.begin + size;

    // The section cache keeps libipt's cache of blocks alive.
    struct pt_image_section_cache *cache = pt_iscache_alloc(NULL);
    pt_iscache_set_limit(cache, 1ull << 30);
    struct pt_image *image = pt_image_alloc(NULL);
    int status = 0;
    for (int i = 3; i + 1 < argc && status >= 0; i += 2) {
        status = pt_iscache_add_file(cache, argv[i], 0, UINT32_MAX, strtoull(argv[i + 1], NULL, 16));
        if (status >= 0)
            status = pt_image_add_cached(image, cache, status, NULL);
    }
    if (status >= 0)
        status = strcmp(argv[1], "list") ? count(&config, image) : list(&config, image);
    if (status != -pte_eos)
        fprintf(stderr, "%s\n", pt_errstr(pt_errcode(status)));
    return status != -pte_eos;
}
