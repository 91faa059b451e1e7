#include "lbio_uring/overlay.h"

enum {
    CHUNK_BYTES = 1024
};

struct chunk {
    RB_ENTRY(chunk) node;
    uint64_t offset;
    uint8_t bytes[];
};

RB_HEAD(overlay, chunk);

static int compare_chunks(const struct chunk *a, const struct chunk *b)
{
    return compare_u64(a->offset, b->offset);
}

RB_DEFINE(overlay, chunk, node, compare_chunks)

struct overlay *overlay_create(void)
{
    return must_zalloc(sizeof(struct overlay));
}

void overlay_destroy(struct overlay *overlay)
{
    if (!overlay)
        return;
    struct chunk *chunk;
    struct chunk *next;
    RB_FOREACH_SAFE (chunk, overlay, overlay, next) {
        RB_REMOVE(overlay, overlay, chunk);
        free(chunk);
    }
    free(overlay);
}

static void copy_chunk(struct overlay *overlay, uint64_t offset, uint8_t *memory, bool is_write)
{
    struct chunk key = {.offset = offset};
    struct chunk *chunk = RB_FIND(overlay, overlay, &key);
    if (!is_write) {
        if (chunk)
            memcpy(memory, chunk->bytes, CHUNK_BYTES);
        return;
    }
    if (!chunk) {
        chunk = must_alloc(sizeof(*chunk) + CHUNK_BYTES);
        chunk->offset = offset;
        RB_INSERT(overlay, overlay, chunk);
    }
    memcpy(chunk->bytes, memory, CHUNK_BYTES);
}

static void copy_request(struct overlay *overlay, const struct lbio *request, bool is_write)
{
    uint64_t offset = request->offset;
    for (unsigned i = 0; i < request->vector_count; i++) {
        const struct iovec *vector = &request->vectors[i];
        for (size_t at = 0; at < vector->iov_len; at += CHUNK_BYTES, offset += CHUNK_BYTES)
            copy_chunk(overlay, offset, (uint8_t *)vector->iov_base + at, is_write);
    }
}

int overlay_absorb(struct overlay *overlay, const struct lbio *write)
{
    copy_request(overlay, write, true);
    return 0;
}

void overlay_patch(struct overlay *overlay, const struct lbio *read)
{
    copy_request(overlay, read, false);
}

bool overlay_seek(struct overlay *overlay, uint64_t *offset)
{
    const struct chunk *chunk = RB_NFIND(overlay, overlay, &(struct chunk){.offset = *offset});
    if (chunk)
        *offset = chunk->offset;
    return chunk;
}

void overlay_read(struct overlay *overlay, uint64_t offset, uint8_t *memory, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += CHUNK_BYTES)
        copy_chunk(overlay, offset + at, memory + at, false);
}
