/*
 * Listing. Entries move when a leaf splits or a directory gets its index, so a cookie is a place
 * in hash order. Only a directory that will never be indexed is listed by offset.
 */
#include "base/checksum.h"
#include "dir/internal.h"
#include "format/locked_name.h"

enum {
    COOKIE_DOT = 0,
    COOKIE_DOT_DOT = 1,
    COOKIE_FIRST_NAME = 2,
};

struct placed_entry {
    uint64_t position;
    const dir_entry *entry;
    struct name_hash hash;
};

struct listing {
    struct inode *dir;
    struct block_format format;
    uint64_t cookie;
    dir_visitor *visit;
    void *context;
    bool is_stopped;

    /* One leaf's entries, or those of several that share a hash. */
    struct page **leaves;
    size_t leaf_count;
    size_t leaf_capacity;
    struct placed_entry *entries;
    size_t count;
    size_t capacity;
};

static void offer(struct listing *listing, uint64_t position, struct name name, uint32_t ino,
                  mode_t type)
{
    if (!listing->is_stopped && position >= listing->cookie)
        listing->is_stopped =
            !listing->visit(listing->context, &(struct dir_item){name, ino, type, position + 1});
}

static void offer_entry(struct listing *listing, struct placed_entry placed)
{
    const struct inode *dir = listing->dir;
    struct name name = dir_entry_name(placed.entry);
    char text[EXT2_NAME_LEN];
    if (name_is_dots(name))
        return;
    if (listing->format.has_encrypted_names)
        name = locked_name_encode(name, placed.hash, text);
    mode_t type =
        dir->volume->geometry.has_file_types ? dir_mode_of_type(placed.entry->file_type) : 0;
    offer(listing, placed.position, name, placed.entry->inode, type);
}

/* Takes over the reference to the leaf. */
static void gather(struct listing *listing, struct page *leaf, uint8_t hash_version)
{
    listing->leaves =
        grow_array(listing->leaves, &listing->leaf_capacity, listing->leaf_count + 1, sizeof(leaf));
    listing->leaves[listing->leaf_count++] = leaf;
    for (dir_entry *entry = NULL; (entry = dir_leaf_next(&listing->format, leaf->data, entry));) {
        struct name name = dir_entry_name(entry);
        struct name_hash hash = dir_entry_hash(listing->dir, hash_version, entry);
        /* The legacy hash has no minor half; a CRC keeps its colliding names apart. */
        uint32_t minor = hash.minor ? hash.minor : crc32c(0, name.text, name.length);
        listing->entries = grow_array(listing->entries, &listing->capacity, listing->count + 1,
                                      sizeof(*listing->entries));
        /* A cookie is a signed offset, and one past the last must stay within the same major. */
        uint64_t position = join_halves(min_u64(minor, UINT32_MAX - 16), hash.major >> 1);
        listing->entries[listing->count++] = (struct placed_entry){position, entry, hash};
    }
}

static int compare_places(const void *left, const void *right)
{
    const struct placed_entry *a = left;
    const struct placed_entry *b = right;
    if (a->position != b->position)
        return compare_u64(a->position, b->position);
    if (a->entry->name_len != b->entry->name_len)
        return compare_u64(a->entry->name_len, b->entry->name_len);
    return memcmp(a->entry->name, b->entry->name, a->entry->name_len);
}

static void offer_gathered(struct listing *listing)
{
    if (listing->count > 1)
        qsort(listing->entries, listing->count, sizeof(*listing->entries), compare_places);
    /* Names that collide in all 63 bits take the places after, so each can be resumed from. */
    uint64_t next_free = COOKIE_FIRST_NAME;
    for (size_t i = 0; i < listing->count; i++) {
        struct placed_entry placed = listing->entries[i];
        placed.position = max_u64(placed.position, next_free);
        offer_entry(listing, placed);
        next_free = placed.position + 1;
    }
    pages_put(listing->dir->volume->cache, listing->leaves, listing->leaf_count);
    listing->leaf_count = listing->count = 0;
}

static bool has_gathered(const struct listing *listing, const struct page *leaf)
{
    for (size_t i = 0; i < listing->leaf_count; i++)
        if (listing->leaves[i] == leaf)
            return true;
    return false;
}

static int list_leaves(struct listing *listing, struct htree_path *path)
{
    int err = htree_seek(path, (uint32_t)(listing->cookie >> 32) << 1);
    /* A damaged index could name the same leaves over and over. */
    for (uint32_t seen = 0; !err && !listing->is_stopped; seen++) {
        if (seen == dir_block_count(listing->dir))
            return inode_damaged(listing->dir, "its index names too many blocks");
        struct page *leaf;
        err = htree_read_leaf(path, &leaf);
        if (err)
            break;
        if (has_gathered(listing, leaf)) {
            page_put(listing->dir->volume->cache, leaf);
            return inode_damaged(listing->dir, "its index names a block twice");
        }
        gather(listing, leaf, path->hash_version);
        uint32_t key;
        bool has_next = htree_next_key(path, &key);
        if (!has_next || !(key & HASH_CONTINUES))
            offer_gathered(listing);
        if (!has_next)
            break;
        err = htree_advance(path);
    }
    return err;
}

static int list_indexed(struct listing *listing)
{
    struct htree_path path;
    int err = htree_open(listing->dir, &path);
    if (!err)
        err = list_leaves(listing, &path);
    htree_release(&path);
    return err;
}

static int list_one_block(struct listing *listing)
{
    struct page *leaf;
    int err = dir_read(listing->dir, 0, KIND_DIR_LEAF, &leaf);
    if (!err) {
        gather(listing, leaf, listing->dir->volume->geometry.default_hash);
        offer_gathered(listing);
    }
    return err;
}

static int list_by_offset(struct listing *listing)
{
    uint32_t shift = listing->dir->volume->geometry.block_shift;
    uint64_t offset = max_u64(listing->cookie, COOKIE_FIRST_NAME) - COOKIE_FIRST_NAME;
    for (uint32_t lblk = min_u64(offset >> shift, LBLK_END); !listing->is_stopped; lblk++) {
        struct page *leaf;
        int err = dir_read_next_leaf(listing->dir, &lblk, &leaf);
        if (err || !leaf)
            return err;
        uint64_t base = COOKIE_FIRST_NAME + ((uint64_t)lblk << shift);
        for (dir_entry *entry = NULL; (entry = dir_leaf_next(&listing->format, leaf->data, entry));)
            offer_entry(listing,
                        (struct placed_entry){.position = base + ((uint8_t *)entry - leaf->data),
                                              .entry = entry});
        page_put(listing->dir->volume->cache, leaf);
    }
    return 0;
}

int dir_list(struct inode *dir, uint64_t cookie, dir_visitor *visit, void *context)
{
    struct listing listing = {
        .dir = dir,
        .format = dir_block_format(dir),
        .cookie = cookie,
        .visit = visit,
        .context = context,
    };
    if (cookie < COOKIE_FIRST_NAME) {
        uint32_t parent_ino;
        int err = dir_lookup(dir, name_of(".."), &parent_ino);
        if (err)
            return err;
        offer(&listing, COOKIE_DOT, name_of("."), dir->ino, S_IFDIR);
        offer(&listing, COOKIE_DOT_DOT, name_of(".."), parent_ino, S_IFDIR);
    }
    int err;
    if (dir_is_indexed(dir))
        err = list_indexed(&listing);
    else if (dir->volume->geometry.has_dir_index && dir_block_count(dir) == 1)
        err = list_one_block(&listing);
    else
        err = list_by_offset(&listing);
    pages_put(dir->volume->cache, listing.leaves, listing.leaf_count);
    free(listing.leaves);
    free(listing.entries);
    return err;
}

struct locked_search {
    struct name shown;
    uint32_t major;
    uint32_t ino;
};

static bool match_shown(void *context, const struct dir_item *item)
{
    struct locked_search *search = context;
    if (name_equals(item->name, search->shown))
        search->ino = item->ino;
    return search->ino == 0 && locked_name_major(item->name) <= search->major;
}

int dir_look_up_locked(struct inode *dir, struct name shown, uint32_t *ino)
{
    struct locked_search search = {shown, locked_name_major(shown), 0};
    uint64_t cookie = max_u64(join_halves(0, search.major >> 1), COOKIE_FIRST_NAME);
    int err = dir_list(dir, cookie, match_shown, &search);
    *ino = search.ino;
    return err || search.ino ? err : -ENOENT;
}

static bool note_any(void *context, const struct dir_item *item UNUSED)
{
    *(bool *)context = true;
    return false;
}

int dir_check_empty(struct inode *dir)
{
    bool has_any = false;
    int err = dir_list(dir, COOKIE_FIRST_NAME, note_any, &has_any);
    return !err && has_any ? -ENOTEMPTY : err;
}
