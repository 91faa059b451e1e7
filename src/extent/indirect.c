/*
 * Indirect blocks. The root has twelve pointers to data, then one each to a single, a double and a
 * triple indirect table. A table is a block of 32-bit pointers, in which 0 is a hole.
 */
#include "extent/internal.h"

enum {
    MAX_DEPTH = 3
};

struct table_level {
    struct page *buffer; /* NULL for the root */
    uint32_t *pointers;
    uint32_t index;
    uint32_t end;  /* of the pointers that are like the one at `index` */
    uint64_t span; /* the blocks under each of those */
};

struct table_path {
    struct table_level levels[MAX_DEPTH + 1]; /* from the root down */
    unsigned depth;
    unsigned reached; /* the lowest level that exists */
    uint64_t offset;  /* among the blocks under the root's pointer */
};

static uint32_t pointers_per_table(const struct geometry *geometry)
{
    return geometry->block_bytes / sizeof(uint32_t);
}

uint64_t indirect_max_blocks(const struct geometry *geometry)
{
    uint64_t count = pointers_per_table(geometry);
    return min_u64(EXT2_NDIR_BLOCKS + count + count * count + count * count * count, LBLK_END);
}

/* All that can be known without reading a table. `lblk` is below indirect_max_blocks(). */
static void plan(const struct geometry *geometry, uint32_t lblk, struct table_path *path)
{
    *path = (struct table_path){.levels[0] = {.index = lblk, .end = EXT2_NDIR_BLOCKS, .span = 1}};
    if (lblk < EXT2_NDIR_BLOCKS)
        return;
    uint32_t count = pointers_per_table(geometry);
    uint64_t span = count;
    path->offset = lblk - EXT2_NDIR_BLOCKS;
    for (path->depth = 1; path->offset >= span; path->depth++, span *= count)
        path->offset -= span;
    uint32_t index = EXT2_IND_BLOCK + path->depth - 1;
    path->levels[0] = (struct table_level){.index = index, .end = index + 1, .span = span};
    for (unsigned i = 1; i <= path->depth; i++) {
        span /= count;
        path->levels[i] =
            (struct table_level){.index = path->offset / span % count, .end = count, .span = span};
    }
}

unsigned indirect_depth(const struct geometry *geometry, uint32_t lblk)
{
    struct table_path path;
    plan(geometry, min_u64(lblk, indirect_max_blocks(geometry) - 1), &path);
    return path.depth;
}

const char *indirect_verify_root(const struct block_map *map)
{
    return indirect_pointers_verify(map->volume, (const uint32_t *)map->root, EXT2_N_BLOCKS);
}

static const char *verify_table(const void *context, uint64_t pblk UNUSED, uint8_t *block)
{
    const struct volume *volume = context;
    return indirect_pointers_verify(volume, (uint32_t *)block,
                                    pointers_per_table(&volume->geometry));
}

/* Each height is a kind of its own, so a table that leads back to itself is seen as damage. */
static enum block_kind kind_of_next_table(const struct table_path *path)
{
    return KIND_INDIRECT + (path->depth - path->reached - 1);
}

static uint32_t *lowest_pointer(struct table_path *path)
{
    return &path->levels[path->reached].pointers[path->levels[path->reached].index];
}

static void enter(struct table_path *path, struct page *table)
{
    struct table_level *level = &path->levels[++path->reached];
    level->buffer = table;
    level->pointers = (uint32_t *)table->data;
}

static void release(struct block_map *map, struct table_path *path)
{
    for (unsigned i = 1; i <= path->depth; i++)
        page_put(map->volume->cache, path->levels[i].buffer);
}

/* Release the path whatever the result. */
static int descend(struct block_map *map, uint32_t lblk, struct table_path *path)
{
    plan(&map->volume->geometry, lblk, path);
    path->levels[0].pointers = (uint32_t *)map->root;
    while (path->reached < path->depth && *lowest_pointer(path) != 0) {
        struct buffer_type type = {.kind = buffer_kind(kind_of_next_table(path), map->ino),
                                   .verify = verify_table,
                                   .context = map->volume};
        struct page *table;
        int err = volume_read(map->volume, *lowest_pointer(path), &type, &table);
        if (err)
            return err;
        enter(path, table);
    }
    return 0;
}

static struct extent run_at(struct table_path *path, uint32_t lblk)
{
    const struct table_level *level = &path->levels[path->reached];
    const uint32_t *pointers = lowest_pointer(path);
    uint64_t pblk = pointers[0];
    uint32_t count = 1;
    while (level->index + count < level->end && pointers[count] == (pblk ? pblk + count : 0))
        count++;
    uint64_t length = count * level->span - path->offset % level->span;
    return (struct extent){lblk, min_u64(length, LBLK_END - lblk), pblk,
                           pblk ? EXTENT_WRITTEN : EXTENT_HOLE};
}

int indirect_lookup(struct block_map *map, uint32_t lblk, struct extent *run)
{
    if (lblk >= indirect_max_blocks(&map->volume->geometry)) {
        *run = (struct extent){lblk, LBLK_END - lblk, 0, EXTENT_HOLE};
        return 0;
    }
    struct table_path path;
    int err = descend(map, lblk, &path);
    if (!err)
        *run = run_at(&path, lblk);
    release(map, &path);
    return err;
}

int indirect_list(struct block_map *map, bool holds_metadata, struct map_blocks *blocks)
{
    uint64_t listed[MAX_DEPTH + 1] = {0}; /* the last table at each level */
    uint64_t end = indirect_max_blocks(&map->volume->geometry);
    int err = 0;
    for (uint32_t lblk = 0; !err && lblk < end;) {
        struct table_path path;
        err = descend(map, lblk, &path);
        for (unsigned i = 1; !err && i <= path.reached; i++) {
            uint64_t pblk = path.levels[i].buffer->index;
            if (pblk != listed[i])
                err = map_blocks_add(map, blocks, (struct map_range){pblk, 1, true});
            listed[i] = pblk;
        }
        struct extent run = run_at(&path, lblk);
        if (!err && run.state != EXTENT_HOLE)
            err = map_blocks_add(map, blocks,
                                 (struct map_range){run.pblk, run.length, holds_metadata});
        lblk += run.length;
        release(map, &path);
    }
    return err;
}

/* Sets `count` pointers at the lowest level: to `pblk` and those after it, or to 0. */
static void point(struct handle *handle, struct block_map *map, struct table_path *path,
                  uint64_t pblk, uint32_t count)
{
    const struct table_level *level = &path->levels[path->reached];
    ASSERT(level->index + count <= level->end);
    for (uint32_t i = 0; i < count; i++)
        level->pointers[level->index + i] = pblk ? pblk + i : 0;
    map->has_changed = handle->has_changes = true;
    if (level->buffer)
        journal_dirty(handle, level->buffer);
}

static int add_missing_tables(struct handle *handle, struct block_map *map, struct table_path *path,
                              enum space_class space_class)
{
    while (path->reached < path->depth) {
        struct page *table;
        int err = map_block_allocate(handle, map, kind_of_next_table(path), space_class, &table);
        if (err)
            return err;
        point(handle, map, path, table->index, 1);
        enter(path, table);
    }
    return 0;
}

static int free_empty_tables(struct handle *handle, struct block_map *map, struct table_path *path)
{
    uint32_t block_bytes = map->volume->geometry.block_bytes;
    int err = 0;
    while (!err && path->reached > 0 &&
           all_zero(path->levels[path->reached].pointers, block_bytes)) {
        uint64_t pblk = path->levels[path->reached--].buffer->index;
        point(handle, map, path, 0, 1);
        err = map_block_free(handle, map, pblk);
    }
    return err;
}

int indirect_apply(struct handle *handle, struct block_map *map, const struct extent *change,
                   enum space_class space_class)
{
    bool fills = change->state != EXTENT_HOLE;
    if (change->lblk >= indirect_max_blocks(&map->volume->geometry))
        return fills ? -EFBIG : 0;
    struct table_path path;
    int err = descend(map, change->lblk, &path);
    if (!err && fills)
        err = add_missing_tables(handle, map, &path, space_class);
    if (!err && (fills || *lowest_pointer(&path) != 0))
        point(handle, map, &path, fills ? change->pblk : 0, change->length);
    int free_err = err && err != -ENOSPC ? 0 : free_empty_tables(handle, map, &path);
    release(map, &path);
    return free_err ? free_err : err;
}

void indirect_shape_request(struct block_map *map, uint32_t lblk, struct block_request *request)
{
    const struct geometry *geometry = &map->volume->geometry;
    struct table_path path;
    plan(geometry, min_u64(lblk, indirect_max_blocks(geometry) - 1), &path);
    uint32_t count =
        min_u64(request->count, path.levels[path.depth].end - path.levels[path.depth].index);
    request->growing_room += request->count - count;
    request->count = count;
    request->needs_32_bits = true;
    struct extent before;
    if (lblk > 0 && indirect_lookup(map, lblk - 1, &before) == 0 && before.state == EXTENT_WRITTEN)
        request->goal = before.pblk + 1;
}
