#include "file/verity.h"

#include "base/log.h"
#include "file/file.h"

static int fail(const struct inode *inode, const char *problem)
{
    if (log_allowed())
        log_line("%s: inode %" PRIu32 " fails its verity check (%s); restore it from a copy",
                 inode->volume->device->path, inode->ino, problem);
    return -EIO;
}

static int load_page_at(struct inode *inode, uint64_t offset, struct page **page)
{
    uint64_t lblk = offset >> inode->volume->geometry.block_shift;
    *page = NULL;
    int err = lblk < LBLK_END ? file_load_page(inode, lblk, page) : 0;
    return err || *page ? err : fail(inode, "a block of its tree is missing");
}

static int find_end_of_blocks(struct inode *inode, uint64_t *end)
{
    uint32_t shift = inode->volume->geometry.block_shift;
    struct extent run;
    *end = 0;
    for (uint64_t lblk = verity_tree_at(inode->size) >> shift; lblk < LBLK_END;
         lblk += run.length) {
        int err = map_lookup(&inode->map, lblk, &run);
        if (err)
            return err;
        if (run.state != EXTENT_HOLE)
            *end = (uint64_t)extent_end(&run) << shift;
    }
    return *end ? 0 : fail(inode, "it has no descriptor");
}

/* The descriptor begins a block, and the last four bytes of the last block give its length. */
static int load_descriptor(struct inode *inode, struct verity_tree *tree)
{
    const struct geometry *geometry = &inode->volume->geometry;
    struct page *page;
    uint64_t end;
    uint32_t bytes;
    int err = find_end_of_blocks(inode, &end);
    if (!err)
        err = load_page_at(inode, end - sizeof(bytes), &page);
    if (err)
        return err;
    memcpy(&bytes, page->data + geometry->block_bytes - sizeof(bytes), sizeof(bytes));
    page_put(inode->volume->cache, page);
    if (bytes < VERITY_DESCRIPTOR_BYTES ||
        bytes + sizeof(bytes) > end - verity_tree_at(inode->size))
        return fail(inode, "its descriptor has a bad length");

    err = load_page_at(inode, end - sizeof(bytes) - bytes, &page);
    if (err)
        return err;
    const char *problem =
        verity_descriptor_parse(page->data, inode->size, geometry->block_shift, tree);
    page_put(inode->volume->cache, page);
    return problem ? fail(inode, problem) : 0;
}

int verity_open(struct inode *inode, struct verity_tree **tree)
{
    struct verity_tree loaded;
    struct range_lock lock;
    range_lock(&lock, inode, 0, 1, RANGE_SHARED);
    int err = load_descriptor(inode, &loaded);
    range_unlock(&lock);
    *tree = err ? NULL : memcpy(must_alloc(sizeof(loaded)), &loaded, sizeof(loaded));
    return err;
}

static const uint8_t *unit_of(const struct verity_walk *walk, const struct verity_step *step)
{
    return step->page->data + step->unit_at % walk->inode->volume->geometry.block_bytes;
}

/* Descends from the root to the digest of that unit of the contents, and verifies what is new. */
static int find_digest(struct verity_walk *walk, uint64_t index, const uint8_t **digest)
{
    const struct verity_tree *tree = walk->tree;
    *digest = tree->root;
    for (unsigned level = tree->levels; level-- > 0;) {
        struct verity_step *step = &walk->steps[level];
        uint64_t below = index >> (level * tree->fanout_shift);
        uint64_t at = tree->level_at[level] + (below >> tree->fanout_shift << tree->unit_shift);
        if (!step->page || step->unit_at != at) {
            page_put(walk->inode->volume->cache, step->page);
            step->unit_at = at;
            int err = load_page_at(walk->inode, at, &step->page);
            if (err)
                return err;
            if (!verity_unit_matches(tree, unit_of(walk, step), 1U << tree->unit_shift, *digest))
                return fail(walk->inode, "its tree has changed");
        }
        *digest = unit_of(walk, step) + below % (1U << tree->fanout_shift) * tree->digest_bytes;
    }
    return 0;
}

int verity_check_block(struct verity_walk *walk, uint32_t lblk, const uint8_t *data)
{
    const struct geometry *geometry = &walk->inode->volume->geometry;
    uint32_t unit_bytes = 1U << walk->tree->unit_shift;
    uint64_t at = (uint64_t)lblk << geometry->block_shift;
    uint64_t end = min_u64(at + geometry->block_bytes, walk->inode->size);
    for (; at < end; at += unit_bytes, data += unit_bytes) {
        const uint8_t *digest;
        int err = find_digest(walk, at / unit_bytes, &digest);
        if (err)
            return err;
        if (!verity_unit_matches(walk->tree, data, min_u64(unit_bytes, end - at), digest))
            return fail(walk->inode, "its contents have changed");
    }
    return 0;
}

void verity_end_walk(struct verity_walk *walk)
{
    for (unsigned level = 0; level < walk->tree->levels; level++)
        page_put(walk->inode->volume->cache, walk->steps[level].page);
}
