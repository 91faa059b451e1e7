#include "cut.h"

#define SECTOR_BYTES 512

/* Writes that were done before this moment are durable. */
static uint64_t flushed_until(const struct test_device *drive, uint64_t cut_at)
{
    uint64_t until = 0;
    for (size_t i = 0; i < drive->count; i++)
        if (is_flush(drive->trace[i]) && drive->trace[i]->done_at <= cut_at)
            until = max_u64(until, drive->trace[i]->sent_at);
    return until;
}

void cut_power(const struct test_device *drive, uint64_t cut_at, unsigned *random_state,
               uint8_t *medium)
{
    uint64_t flushed = flushed_until(drive, cut_at);
    unsigned kept_percent = rand_r(random_state) % 101;
    /* Writes to one sector never overlap in time, so the order of sending is theirs too. */
    for (size_t i = 0; i < drive->count && drive->trace[i]->sent_at <= cut_at; i++) {
        const struct command *write = drive->trace[i];
        if (!is_write(write))
            continue;
        bool skips_cache = write->op == IO_WRITE_FUA || !drive->device->has_volatile_cache;
        bool is_durable = write->done_at < flushed || (skips_cache && write->done_at <= cut_at);
        if (is_durable || rand_r(random_state) % 3 != 0) {
            if (is_durable || rand_r(random_state) % 100U < kept_percent)
                memcpy(medium + write->offset, write->data, write->bytes);
            continue;
        }
        for (size_t at = 0; at < write->bytes; at += SECTOR_BYTES)
            if (rand_r(random_state) / 16 % 2)
                memcpy(medium + write->offset + at, write->data + at, SECTOR_BYTES);
    }
}
