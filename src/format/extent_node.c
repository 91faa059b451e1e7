#include "format/extent_node.h"

#include "base/checksum.h"

enum {
    /* A smaller block could be split for ever without gaining room. */
    MIN_BLOCK_ENTRIES = 8
};

static void *entry_at(const extent_node *node, unsigned index)
{
    return (uint8_t *)node + (1 + (size_t)index) * EXTENT_ENTRY_BYTES;
}

static unsigned capacity(size_t node_bytes)
{
    return node_bytes / EXTENT_ENTRY_BYTES - 1;
}

void extent_node_init(extent_node *node, size_t node_bytes, unsigned depth)
{
    memset(node, 0, node_bytes);
    node->eh_magic = EXT3_EXT_MAGIC;
    node->eh_max = capacity(node_bytes);
    node->eh_depth = depth;
}

static const char *verify_header(const extent_node *node, size_t node_bytes)
{
    if (node->eh_magic != EXT3_EXT_MAGIC)
        return "bad extent magic";
    if (node->eh_max == 0 || node->eh_max > capacity(node_bytes) || node->eh_entries > node->eh_max)
        return "bad number of extent entries";
    if (node->eh_depth > EXTENT_MAX_DEPTH || (node->eh_depth > 0 && node->eh_entries == 0))
        return "bad extent depth";
    return NULL;
}

const char *extent_node_verify(const extent_node *node, size_t node_bytes)
{
    const char *problem = verify_header(node, node_bytes);
    if (problem)
        return problem;
    uint64_t covered_until = 0;
    for (unsigned i = 0; i < node->eh_entries; i++) {
        uint64_t lblk = extent_node_key(node, i);
        uint32_t length = node->eh_depth == 0 ? extent_leaf_get(node, i).length : 1;
        if (length == 0 || lblk + length > LBLK_END)
            return "bad extent length";
        if (lblk < covered_until)
            return "extents overlap or are out of order";
        covered_until = lblk + length;
    }
    return NULL;
}

static uint32_t block_checksum(const struct block_format *format, const extent_node *node)
{
    return crc32c(format->seed, node, (1 + (size_t)node->eh_max) * EXTENT_ENTRY_BYTES);
}

const char *extent_block_verify(const struct block_format *format, const extent_node *node)
{
    const char *problem = verify_header(node, format->block_bytes);
    if (problem)
        return problem;
    if (node->eh_max < MIN_BLOCK_ENTRIES)
        return "bad number of extent entries";
    const uint32_t *stored = entry_at(node, node->eh_max);
    if (format->has_checksums && *stored != block_checksum(format, node))
        return BAD_CHECKSUM;
    return extent_node_verify(node, format->block_bytes);
}

void extent_block_seal(const struct block_format *format, extent_node *node)
{
    if (format->has_checksums)
        *(uint32_t *)entry_at(node, node->eh_max) = block_checksum(format, node);
}

uint32_t extent_node_key(const extent_node *node, unsigned index)
{
    return *(const uint32_t *)entry_at(node, index);
}

void extent_node_set_key(extent_node *node, unsigned index, uint32_t lblk)
{
    *(uint32_t *)entry_at(node, index) = lblk;
}

int extent_node_search(const extent_node *node, uint32_t lblk)
{
    int low = 0;
    int high = node->eh_entries;
    while (low < high) {
        int middle = (low + high) / 2;
        if (extent_node_key(node, middle) <= lblk)
            low = middle + 1;
        else
            high = middle;
    }
    return low - 1;
}

struct extent extent_leaf_get(const extent_node *leaf, unsigned index)
{
    const struct ext3_extent *raw = entry_at(leaf, index);
    bool is_written = raw->ee_len <= EXTENT_MAX_WRITTEN;
    return (struct extent){
        .lblk = raw->ee_block,
        .length = is_written ? raw->ee_len : raw->ee_len - EXTENT_MAX_WRITTEN,
        .pblk = join_halves(raw->ee_start, raw->ee_start_hi),
        .state = is_written ? EXTENT_WRITTEN : EXTENT_UNWRITTEN,
    };
}

void extent_leaf_set(extent_node *leaf, unsigned index, const struct extent *extent)
{
    ASSERT(extent->length > 0 && extent->length <= extent_max_length(extent->state));
    *(struct ext3_extent *)entry_at(leaf, index) = (struct ext3_extent){
        .ee_block = extent->lblk,
        .ee_len = extent->length + (extent->state == EXTENT_WRITTEN ? 0 : EXTENT_MAX_WRITTEN),
        .ee_start = extent->pblk,
        .ee_start_hi = extent->pblk >> 32,
    };
}

uint64_t extent_index_child(const extent_node *node, unsigned index)
{
    const struct ext3_extent_idx *raw = entry_at(node, index);
    return join_halves(raw->ei_leaf, raw->ei_leaf_hi);
}

void extent_index_set(extent_node *node, unsigned index, uint32_t lblk, uint64_t child_pblk)
{
    *(struct ext3_extent_idx *)entry_at(node, index) = (struct ext3_extent_idx){
        .ei_block = lblk,
        .ei_leaf = child_pblk,
        .ei_leaf_hi = child_pblk >> 32,
    };
}

void extent_node_splice(extent_node *node, unsigned index, unsigned removed, unsigned added)
{
    unsigned following = node->eh_entries - index - removed;
    ASSERT(index + added + following <= node->eh_max);
    memmove(entry_at(node, index + added), entry_at(node, index + removed),
            (size_t)following * EXTENT_ENTRY_BYTES);
    node->eh_entries = index + added + following;
}

void extent_node_move_tail(extent_node *from, unsigned index, extent_node *to)
{
    unsigned moved = from->eh_entries - index;
    extent_node_splice(to, 0, 0, moved);
    memcpy(entry_at(to, 0), entry_at(from, index), (size_t)moved * EXTENT_ENTRY_BYTES);
    from->eh_entries = index;
}

void extent_node_move_head(extent_node *from, unsigned count, extent_node *to)
{
    unsigned end = to->eh_entries;
    extent_node_splice(to, end, 0, count);
    memcpy(entry_at(to, end), entry_at(from, 0), (size_t)count * EXTENT_ENTRY_BYTES);
    extent_node_splice(from, 0, count, 0);
}
