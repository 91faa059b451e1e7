/*
 * Telling the stores that came before some moment from those after it, when all reach us later.
 * At that moment we take a checksum of each page that the client holds. A page that comes back with
 * its checksum has not been stored to since.
 *
 * Asking the kernel to write its pages back would be simpler, but that call waits for us without
 * end: a daemon that was killed during it would never exit.
 */
#include "base/checksum.h"
#include "fs/internal.h"

/* These two bound the time that summing takes. Each page that the client lacks costs a look. */
#define MAX_SUMMED_BYTES (64 * MIB)
#define MAX_LOOKS 512
/* By then the kernel has written back what was dirty. */
#define WRITEBACK_DELAY_NS (60 * NS_PER_S)

enum page_age {
    STORED_BEFORE,
    STORED_AFTER,
    STORED_UNKNOWN,
};

struct page_sum {
    uint32_t bytes; /* 0 if the client lacked the page */
    uint32_t crc;
};

struct page_sums {
    enum page_sums_purpose purpose;
    uint64_t taken_ns;
    bool sees_all_pages;
    /* Page numbers. The client held none outside these, and the first `count` were looked at. */
    uint64_t first;
    uint64_t end;
    size_t count;
    struct page_sum pages[];
};

static struct page_sum sum_of(const uint8_t *data, size_t bytes)
{
    return (struct page_sum){bytes, crc32c(UINT32_MAX, data, bytes)};
}

static void add_to_sum(void *context, const struct iovec *pieces, size_t count)
{
    struct page_sum *sum = context;
    for (size_t i = 0; i < count; i++) {
        sum->bytes += pieces[i].iov_len;
        sum->crc = crc32c(sum->crc, pieces[i].iov_base, pieces[i].iov_len);
    }
}

/* A forbidden store to the same page would otherwise take the earlier ones with it. */
static void save_stores(struct fs *fs, struct inode *inode, uint64_t offset, const uint8_t *page,
                        struct page_sum theirs)
{
    struct page_sum ours = {.crc = UINT32_MAX};
    struct file_read read = {
        .offset = offset, .bytes = theirs.bytes, .sink = add_to_sum, .context = &ours};
    if (file_read(inode, &read) == 0 && memcmp(&ours, &theirs, sizeof(ours)) != 0)
        fs_write_pages(fs, &(struct fs_file){.inode = inode, .can_write = true}, offset, page,
                       theirs.bytes);
}

static void look_at_pages(struct fs *fs, const struct caller *caller, struct inode *inode,
                          struct page_sums *sums, size_t most)
{
    size_t page_bytes = getpagesize();
    uint8_t *buffer = must_alloc(MAX_READ_BYTES);
    for (unsigned looks = 0; sums->count < most && looks < MAX_LOOKS; looks++) {
        size_t wanted = min_u64((most - sums->count) * page_bytes, MAX_READ_BYTES);
        uint64_t offset = (sums->first + sums->count) * page_bytes;
        ssize_t bytes = caller->peek(caller, inode, offset, buffer, wanted);
        if (bytes < 0)
            break;
        if (bytes == 0)
            sums->pages[sums->count++] = (struct page_sum){0};
        for (size_t at = 0; at < (size_t)bytes; at += page_bytes) {
            struct page_sum sum = sum_of(buffer + at, min_u64(bytes - at, page_bytes));
            sums->pages[sums->count++] = sum;
            if (sums->purpose == SUMS_FOR_IMMUTABLE)
                save_stores(fs, inode, offset + at, buffer + at, sum);
        }
    }
    free(buffer);
}

struct page_sums *page_sums_take(struct fs *fs, const struct caller *caller, struct inode *inode,
                                 enum page_sums_purpose purpose)
{
    struct client_cache *cache = &as_node(inode)->client_cache;
    if (cache->writers == 0 || !caller->peek)
        return NULL;
    inode_lock_shared(inode);
    uint64_t size = inode->size;
    inode_unlock(inode);
    cache->read_since_sums = (struct span){0};
    struct span span = cache->pages;
    uint32_t shift = fs->volume.geometry.block_shift;
    size_t page_bytes = getpagesize();
    uint64_t first = ((uint64_t)span.first << shift) / page_bytes;
    uint64_t end = div_round_up(min_u64((uint64_t)span.end << shift, size), page_bytes);
    size_t most = min_u64(end - min_u64(first, end), MAX_SUMMED_BYTES / page_bytes);

    struct page_sums *sums = must_alloc(sizeof(*sums) + most * sizeof(*sums->pages));
    /* A kernel that gathers writes has pages past our size, and does not show half-written ones. */
    *sums = (struct page_sums){
        .purpose = purpose,
        .taken_ns = monotonic_ns(),
        .sees_all_pages = !fs->config.client_owns_times,
        .first = first,
        .end = end,
    };
    look_at_pages(fs, caller, inode, sums, most);
    return sums;
}

void page_sums_replace(struct inode *inode, struct page_sums *sums)
{
    struct node *node = as_node(inode);
    free(node->page_sums);
    node->page_sums = node->client_cache.writers > 0 ? sums : NULL;
    if (!node->page_sums)
        free(sums);
    else if (sums->purpose == SUMS_FOR_IMMUTABLE)
        as_node(inode)->has_wrong_pages = true;
}

static enum page_age age_of(const struct inode *inode, uint64_t offset, const uint8_t *data,
                            size_t bytes)
{
    const struct client_cache *cache = &as_node(inode)->client_cache;
    const struct page_sums *sums = as_node(inode)->page_sums;
    uint64_t page = offset / getpagesize();
    bool was_read = span_has(cache->read_since_sums, offset >> inode->volume->geometry.block_shift);
    if (page < sums->first || page >= sums->end)
        return sums->sees_all_pages ? STORED_AFTER : STORED_UNKNOWN;
    /* Only a guess, so good enough for a time but not for refusing data. */
    if (page - sums->first >= sums->count)
        return was_read && sums->purpose == SUMS_FOR_MTIME ? STORED_AFTER : STORED_UNKNOWN;
    struct page_sum then = sums->pages[page - sums->first];
    /* If the page was not read again, it had been dropped while this write was on its way. */
    if (then.bytes == 0)
        return was_read && sums->sees_all_pages ? STORED_AFTER : STORED_UNKNOWN;
    if (then.bytes != bytes)
        return STORED_UNKNOWN;
    return then.crc == sum_of(data, bytes).crc ? STORED_BEFORE : STORED_AFTER;
}

/* Shortens `pages` to those of the same age. */
static enum page_age age_of_run(const struct inode *inode, struct file_write *pages)
{
    size_t page_bytes = getpagesize();
    enum page_age age = STORED_UNKNOWN;
    for (size_t at = 0; at < pages->bytes;) {
        uint64_t offset = pages->offset + at;
        size_t bytes = min_u64(page_bytes - offset % page_bytes, pages->bytes - at);
        enum page_age next = age_of(inode, offset, pages->data + at, bytes);
        if (at > 0 && next != age)
            pages->bytes = at;
        else
            age = next;
        at += bytes;
    }
    return age;
}

struct page_verdict page_sums_judge(struct inode *inode, struct file_write *pages)
{
    struct page_verdict verdict = {0};
    inode_lock_shared(inode);
    const struct page_sums *sums = as_node(inode)->page_sums;
    if (sums && sums->purpose == SUMS_FOR_MTIME) {
        enum page_age age = age_of_run(inode, pages);
        bool is_recent = monotonic_ns() - sums->taken_ns < WRITEBACK_DELAY_NS;
        verdict.keeps_times = age == STORED_BEFORE || (age == STORED_UNKNOWN && is_recent);
    } else if (sums && has_flags(inode, EXT2_IMMUTABLE_FL)) {
        verdict.is_forbidden = age_of_run(inode, pages) == STORED_AFTER;
    } else if (as_node(inode)->has_unseen_writer) {
        /* Without sums the flag is older than any writer, whose open could not be refused. */
        verdict.is_forbidden = has_flags(inode, EXT2_IMMUTABLE_FL);
    }
    inode_unlock(inode);
    return verdict;
}
