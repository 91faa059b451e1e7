/* Reading a dirty log, many blocks at a time. */
#include "journal/internal.h"

enum {
    WINDOW_BLOCKS = 256
};

struct log_window log_window_open(struct journal *journal)
{
    size_t block_bytes = journal->super.block_bytes;
    return (struct log_window){
        .journal = journal, .blocks = must_alloc_aligned(block_bytes, WINDOW_BLOCKS * block_bytes)};
}

void log_window_close(struct log_window *window)
{
    free(window->blocks);
}

int log_window_read(struct log_window *window, uint32_t distance, uint8_t **block)
{
    struct journal *journal = window->journal;
    size_t block_bytes = journal->super.block_bytes;
    if (distance - window->distance >= window->count) {
        struct io_batch batch;
        io_batch_begin(&batch, journal->log_device, IO_READ);
        for (uint32_t i = 0; i < WINDOW_BLOCKS; i++) {
            uint32_t position = log_advance(journal, journal->super.start, distance + i);
            io_batch_add(&batch, log_offset(journal, position), window->blocks + i * block_bytes,
                         block_bytes);
        }
        int err = io_batch_wait(&batch);
        window->distance = distance;
        window->count = err ? 0 : WINDOW_BLOCKS;
        if (err)
            return err;
    }
    *block = window->blocks + (distance - window->distance) * block_bytes;
    return 0;
}
