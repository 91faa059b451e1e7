/*
 * Multiple mount protection. Whoever writes to the volume keeps changing a number in one block.
 * Another host takes over only after the number has stood still for a *wait*, and its own number
 * has then survived a second one.
 *
 * So our writes are safe for one wait after a heartbeat began. Past that they are held back, until
 * a heartbeat shows whether the volume is still ours.
 */
#include "base/checksum.h"
#include "fs/internal.h"
#include "lbio_uring/lbio.h"
#include "source/claim.h"

#include <stdio.h>
#include <unistd.h>

/* On a volume that was free: long enough to notice a host that took it at the same moment. */
#define SHORT_WAIT_NS NS_PER_S
#define FIRST_SECTOR_BYTES 512

struct mmp {
    struct fs *fs;
    struct geometry geometry;
    uint64_t offset;
    uint64_t beat_ns;
    uint16_t check_interval_s; /* which others derive their wait from */
    uint32_t first_sector_sum;
    struct mmp_struct ours; /* as we last wrote it */
    struct mmp_struct *block;
    struct service heart;
};

static uint64_t wait_for(uint32_t check_interval_s)
{
    return min_u64(2 * check_interval_s + 1, check_interval_s + 60) * NS_PER_S;
}

static uint32_t checksum(const struct mmp *mmp, const struct mmp_struct *block)
{
    return crc32c(mmp->geometry.checksum_seed, block, offsetof(struct mmp_struct, mmp_checksum));
}

/* As superblock_seal() does, this leaves the second sector as it was, so no power cut can tear it.
 */
static void seal(const struct mmp *mmp, struct mmp_struct *block)
{
    if (!mmp->geometry.has_checksums)
        return;
    uint32_t *spare = (uint32_t *)((uint8_t *)block + FIRST_SECTOR_BYTES) - 1;
    *spare = crc32c_word_for(crc32c(~0U, block, FIRST_SECTOR_BYTES - sizeof(*spare)),
                             mmp->first_sector_sum);
    block->mmp_checksum = checksum(mmp, block);
}

static int transfer(struct mmp *mmp, enum io_op op)
{
    struct io_batch batch;
    io_batch_begin(&batch, mmp->fs->device, op);
    batch.skips_overlay = batch.is_heartbeat = true;
    io_batch_add(&batch, mmp->offset, mmp->block, mmp->geometry.block_bytes);
    return io_batch_wait(&batch);
}

static int write_number(struct mmp *mmp, uint32_t number)
{
    struct mmp_struct *block = memset(mmp->block, 0, mmp->geometry.block_bytes);
    *block = (struct mmp_struct){.mmp_magic = EXT4_MMP_MAGIC,
                                 .mmp_seq = number,
                                 .mmp_time = wall_clock().tv_sec,
                                 .mmp_check_interval = mmp->check_interval_s};
    if (number == EXT4_MMP_SEQ_CLEAN && mmp->fs->config.is_reproducible) {
        block->mmp_time = mmp->fs->config.epoch_s;
    } else {
        gethostname((char *)block->mmp_nodename, sizeof(block->mmp_nodename) - 1);
        snprintf((char *)block->mmp_bdevname, sizeof(block->mmp_bdevname), "%s",
                 basename(mmp->fs->device->path));
    }
    seal(mmp, block);
    int err = transfer(mmp, IO_WRITE_FUA);
    if (!err)
        mmp->ours = *block;
    return err;
}

/* -EBUSY if the block no longer holds that. */
static int check_holds(struct mmp *mmp, const struct mmp_struct *expected)
{
    int err = transfer(mmp, IO_READ);
    return err || memcmp(mmp->block, expected, sizeof(*expected)) == 0 ? err : -EBUSY;
}

static int write_next_number(struct mmp *mmp)
{
    int err = check_holds(mmp, &mmp->ours);
    return err ? err : write_number(mmp, mmp->ours.mmp_seq % EXT4_MMP_SEQ_MAX + 1);
}

static void allow_writes_after(struct mmp *mmp, uint64_t began_ns)
{
    mmp->fs->device->may_write_until_ns = began_ns + wait_for(mmp->check_interval_s);
}

/* -ECANCELED if the mount ends meanwhile. */
static int beat(struct mmp *mmp)
{
    uint64_t wait_ns = wait_for(mmp->check_interval_s);
    for (;;) {
        uint64_t began_ns = boot_clock_ns();
        int err = write_next_number(mmp);
        if (err)
            return err;
        if (boot_clock_ns() < began_ns + wait_ns) {
            allow_writes_after(mmp, began_ns);
            return 0;
        }
        /* So slow a beat may have overwritten a new owner's, who then writes again. */
        if (!service_wait(&mmp->heart, monotonic_ns() + wait_ns))
            return -ECANCELED;
    }
}

static void stop_writing(struct fs *fs, const char *why)
{
    fs->device->has_other_writer = true;
    if (fs->volume.journal)
        journal_abort(fs->volume.journal, why);
    else
        log_line("%s: %s", fs->device->path, why);
}

static void heart_main(void *argument)
{
    struct mmp *mmp = argument;
    struct device *device = mmp->fs->device;
    while (!device->has_other_writer && service_wait(&mmp->heart, monotonic_ns() + mmp->beat_ns)) {
        int err = beat(mmp);
        if (err == -EBUSY)
            stop_writing(mmp->fs, "another host has taken the volume");
        else if (err == -ECANCELED || (err && device_claim_has_lapsed(device)))
            stop_writing(mmp->fs, "its claim on the volume could not be renewed");
    }
}

static int refuse_busy(const struct mmp *mmp, struct reason *refusal)
{
    char host[sizeof(mmp->block->mmp_nodename) + 1] = "";
    for (size_t i = 0; i < sizeof(host) - 1 && mmp->block->mmp_nodename[i]; i++) {
        uint8_t byte = mmp->block->mmp_nodename[i];
        host[i] = byte >= ' ' && byte <= '~' ? (char)byte : '?';
    }
    if (mmp->block->mmp_seq == EXT4_MMP_SEQ_FSCK)
        return give_reason(
            refusal, -EBUSY,
            "e2fsck on %s is checking it; if that has died, run tune2fs -f -E clear_mmp", host);
    return give_reason(refusal, -EBUSY, "it is in use on %s; unmount it there first", host);
}

static int take_over(struct mmp *mmp)
{
    uint64_t read_ns = boot_clock_ns();
    int err = transfer(mmp, IO_READ);
    struct mmp_struct found = *mmp->block;
    if (err)
        return err;
    if (found.mmp_magic != EXT4_MMP_MAGIC ||
        (mmp->geometry.has_checksums && found.mmp_checksum != checksum(mmp, &found)))
        return -EUCLEAN;
    if (found.mmp_seq == EXT4_MMP_SEQ_FSCK)
        return -EBUSY;
    uint64_t wait_ns = wait_for(min_u64(max_u64(found.mmp_check_interval, mmp->check_interval_s),
                                        EXT4_MMP_MAX_UPDATE_INTERVAL));
    mmp->first_sector_sum = crc32c(~0U, &found, FIRST_SECTOR_BYTES);
    bool is_free = found.mmp_seq == EXT4_MMP_SEQ_CLEAN;
    if (!is_free) {
        fiber_sleep(wait_ns);
        err = check_holds(mmp, &found);
    }
    if (!err)
        err = write_number(mmp, random_u32() % EXT4_MMP_SEQ_MAX + 1);
    if (err)
        return err;
    fiber_sleep(is_free && boot_clock_ns() < read_ns + SHORT_WAIT_NS ? SHORT_WAIT_NS : wait_ns);
    read_ns = boot_clock_ns();
    err = write_next_number(mmp);
    if (!err)
        allow_writes_after(mmp, read_ns);
    return err;
}

static void destroy(struct mmp *mmp)
{
    free(mmp->block);
    free(mmp);
}

int mmp_claim(struct fs *fs, const struct fs_verdict *verdict, struct reason *refusal)
{
    const struct ext2_super_block *super = &verdict->super;
    const struct geometry *geometry = &verdict->geometry;
    if (!(super->s_feature_incompat & EXT4_FEATURE_INCOMPAT_MMP))
        return 0;
    uint32_t update_s =
        super->s_mmp_update_interval ? super->s_mmp_update_interval : EXT4_MMP_UPDATE_INTERVAL;
    uint32_t beat_s = min_u64(update_s, EXT4_MMP_MAX_UPDATE_INTERVAL / 2);
    struct mmp *mmp = must_alloc(sizeof(*mmp));
    *mmp = (struct mmp){
        .fs = fs,
        .geometry = *geometry,
        .offset = super->s_mmp_block << geometry->block_shift,
        .beat_ns = beat_s * NS_PER_S,
        .check_interval_s = max_u64(2 * beat_s, EXT4_MMP_MIN_CHECK_INTERVAL),
        .block = must_alloc_aligned(geometry->block_bytes, geometry->block_bytes),
    };
    bool is_inside = super->s_mmp_block > first_superblock_pblk(geometry) &&
                     super->s_mmp_block < geometry->block_count;
    claim_bypass_network_cache(fs->device);
    int err = is_inside ? take_over(mmp) : -EUCLEAN;
    if (err == -EBUSY)
        refuse_busy(mmp, refusal);
    else if (err)
        give_reason(refusal, err, "its mmp block %s",
                    err == -EUCLEAN ? "is damaged; run e2fsck"
                                    : "cannot be reached; check the drive");
    if (err) {
        destroy(mmp);
        return err;
    }
    fs->mmp = mmp;
    service_start(&mmp->heart, sched_background_worker(fs->device->sched), "the heartbeat",
                  heart_main, mmp);
    return 0;
}

void mmp_release(struct fs *fs)
{
    struct mmp *mmp = fs->mmp;
    if (!mmp)
        return;
    service_stop(&mmp->heart);
    if (!fs->device->has_other_writer && check_holds(mmp, &mmp->ours) == 0)
        write_number(mmp, EXT4_MMP_SEQ_CLEAN);
    fs->device->may_write_until_ns = 0;
    fs->mmp = NULL;
    destroy(mmp);
}
