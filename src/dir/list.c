/*
 * Listing. Entries move when a leaf splits or a directory gets its index, so a cookie is a place
 * in hash order. Only a directory that will never be indexed is listed by offset.
 *
 * A cookie has 31 bits, since the caller may be a 32-bit program. The names whose hashes share
 * their top 30 bits make a bucket, which seldom has more than one. An even cookie is the start of a
 * bucket, and an odd one is a bookmark within one. Neither depends on which names still exist.
 */
#include "dir/internal.h"
#include "format/locked_name.h"

enum {
    COOKIE_DOT = 0,
    COOKIE_DOT_DOT = 1,
    COOKIE_FIRST_NAME = 2,

    BUCKET_SHIFT = 2,
    FIRST_BUCKET = COOKIE_FIRST_NAME / 2,
    /* A bookmark's number is that of its bucket, or up to MAX_BOOKMARKS more. */
    LAST_BUCKET = INT32_MAX / 2 - MAX_BOOKMARKS - 1,

    /* No two entries start within so many bytes. */
    OFFSET_UNIT_BYTES = 8,
};

struct placed_entry {
    struct dir_place place;
    struct page *leaf;
    dir_entry *entry;
};

struct listing {
    struct inode *dir;
    struct bookmarks *bookmarks; /* NULL if it will not be resumed */
    struct dir_place start;      /* in hash order, it has the names after this */
    dir_visitor *visit;
    void *context;
    bool is_stopped;
    struct dir_spot *stop; /* if not NULL, takes the entry at which `visit` stops */

    /* One leaf's entries, or those of several that share a bucket. */
    struct page **leaves;
    size_t leaf_count;
    size_t leaf_capacity;
    struct placed_entry *entries;
    size_t count;
    size_t capacity;
    uint32_t highest_bucket;
};

static uint32_t bucket_of(uint32_t major)
{
    return min_u64(max_u64(major >> BUCKET_SHIFT, FIRST_BUCKET), LAST_BUCKET);
}

static struct dir_place start_of_major(uint32_t major)
{
    return (struct dir_place){.hash.major = major, .name = name_of("")};
}

static struct dir_place start_of_bucket(uint32_t bucket)
{
    return start_of_major(bucket > FIRST_BUCKET ? bucket << BUCKET_SHIFT : 0);
}

static void offer(struct listing *listing, const struct dir_item *item)
{
    listing->is_stopped = listing->is_stopped || !listing->visit(listing->context, item);
}

static void offer_entry(struct listing *listing, const struct placed_entry *placed,
                        uint64_t next_cookie)
{
    const struct inode *dir = listing->dir;
    dir_entry *entry = placed->entry;
    struct name name = dir_entry_name(entry);
    char text[EXT2_NAME_LEN];
    if (dir->record.flags & EXT4_ENCRYPT_FL)
        name = locked_name_encode(name, placed->place.hash, text);
    mode_t type = dir->volume->geometry.has_file_types ? dir_mode_of_type(entry->file_type) : 0;
    offer(listing, &(struct dir_item){name, entry->inode, type, next_cookie});
    if (listing->is_stopped && listing->stop && !listing->stop->buffer) {
        page_hold(placed->leaf);
        *listing->stop = (struct dir_spot){listing->dir, placed->leaf, entry};
    }
}

/* Takes over the reference to the leaf. */
static void gather(struct listing *listing, struct page *leaf, uint8_t hash_version)
{
    struct block_format format = dir_block_format(listing->dir);
    listing->leaves =
        grow_array(listing->leaves, &listing->leaf_capacity, listing->leaf_count + 1, sizeof(leaf));
    listing->leaves[listing->leaf_count++] = leaf;
    for (dir_entry *entry = NULL; (entry = dir_leaf_next(&format, leaf->data, entry));) {
        struct dir_place place = {dir_entry_hash(listing->dir, hash_version, entry),
                                  dir_entry_name(entry)};
        if (name_is_dots(place.name) || dir_place_compare(&place, &listing->start) <= 0)
            continue;
        listing->entries = grow_array(listing->entries, &listing->capacity, listing->count + 1,
                                      sizeof(*listing->entries));
        listing->entries[listing->count++] = (struct placed_entry){place, leaf, entry};
        listing->highest_bucket = max_u64(listing->highest_bucket, bucket_of(place.hash.major));
    }
}

static int compare_entries(const void *left, const void *right)
{
    return dir_place_compare(&((const struct placed_entry *)left)->place,
                             &((const struct placed_entry *)right)->place);
}

static uint32_t cookie_after(const struct listing *listing, const struct placed_entry *placed)
{
    uint32_t bucket = bucket_of(placed->place.hash.major);
    const struct placed_entry *next = placed + 1;
    if (!listing->bookmarks || next == listing->entries + listing->count ||
        bucket_of(next->place.hash.major) != bucket)
        return 2 * (bucket + 1);
    return 2 * bookmark_put(listing->bookmarks, listing->dir->ino, bucket, &placed->place) + 1;
}

static void offer_gathered(struct listing *listing)
{
    if (listing->count > 1)
        qsort(listing->entries, listing->count, sizeof(*listing->entries), compare_entries);
    for (size_t i = 0; i < listing->count && !listing->is_stopped; i++) {
        const struct placed_entry *placed = &listing->entries[i];
        offer_entry(listing, placed, cookie_after(listing, placed));
    }
    pages_put(listing->dir->volume->cache, listing->leaves, listing->leaf_count);
    listing->leaf_count = listing->count = listing->highest_bucket = 0;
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
    int err = htree_seek(path, listing->start.hash.major);
    /* A damaged index could name the same leaves over and over. */
    for (uint32_t seen = 0; !err && !listing->is_stopped; seen++) {
        if (seen == dir_block_count(listing->dir))
            return inode_damaged(listing->dir, "its index names too many blocks");
        const struct htree_level *lowest = &path->levels[path->depth];
        dir_fetch_leaves(listing->dir, lowest->table, lowest->index,
                         htree_size(lowest->table)->count);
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
        bool goes_on =
            has_next && (key & HASH_CONTINUES || bucket_of(key) == listing->highest_bucket);
        if (!goes_on)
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

static bool is_listed_by_hash(const struct inode *dir)
{
    return dir_is_indexed(dir) ||
           (dir->volume->geometry.has_dir_index && dir_block_count(dir) == 1);
}

static int list_by_hash(struct listing listing, struct dir_place start)
{
    listing.start = start;
    int err = dir_is_indexed(listing.dir) ? list_indexed(&listing) : list_one_block(&listing);
    pages_put(listing.dir->volume->cache, listing.leaves, listing.leaf_count);
    free(listing.leaves);
    free(listing.entries);
    return err;
}

static bool is_before_cookie(void *context, const struct dir_item *item)
{
    return item->next_cookie < *(const uint32_t *)context;
}

/*
 * For a bookmark of an earlier mount, or one that was dropped. Listing the buckets that it may lie
 * in makes it again, as it was unless they have changed.
 */
static int remake_bookmark(struct listing listing, uint32_t number)
{
    uint32_t cookie = 2 * number + 1;
    listing.visit = is_before_cookie;
    listing.context = &cookie;
    return list_by_hash(listing, start_of_bucket(number - min_u64(number, MAX_BOOKMARKS)));
}

static int resume_by_hash(struct listing listing, uint64_t cookie)
{
    bool is_bookmark = cookie % 2 == 1;
    if (cookie > INT32_MAX || (!is_bookmark && cookie / 2 > LAST_BUCKET))
        return 0;
    uint32_t number = cookie / 2;
    uint32_t ino = listing.dir->ino;
    struct dir_place start = start_of_bucket(number);
    char text[EXT2_NAME_LEN];
    if (is_bookmark && !bookmark_get(listing.bookmarks, ino, number, &start, text)) {
        int err = remake_bookmark(listing, number);
        if (err)
            return err;
        bookmark_get(listing.bookmarks, ino, number, &start, text);
    }
    return list_by_hash(listing, start);
}

static int list_by_offset(struct listing listing, uint64_t cookie)
{
    struct block_format format = dir_block_format(listing.dir);
    uint32_t cookies_per_block = format.block_bytes / OFFSET_UNIT_BYTES;
    uint32_t lblk = min_u64((cookie - COOKIE_FIRST_NAME) / cookies_per_block, LBLK_END);
    for (; !listing.is_stopped; lblk++) {
        dir_fetch_leaves(listing.dir, NULL, lblk, dir_block_count(listing.dir));
        struct page *leaf;
        int err = dir_read_next_leaf(listing.dir, &lblk, &leaf);
        if (err || !leaf)
            return err;
        uint64_t base = COOKIE_FIRST_NAME + (uint64_t)lblk * cookies_per_block;
        for (dir_entry *entry = NULL; (entry = dir_leaf_next(&format, leaf->data, entry));) {
            uint64_t position = base + ((uint8_t *)entry - leaf->data) / OFFSET_UNIT_BYTES;
            if (position >= cookie && !name_is_dots(dir_entry_name(entry)))
                offer_entry(&listing, &(struct placed_entry){.leaf = leaf, .entry = entry},
                            position + 1);
        }
        page_put(listing.dir->volume->cache, leaf);
    }
    return 0;
}

int dir_list(struct inode *dir, struct bookmarks *bookmarks, uint64_t cookie, dir_visitor *visit,
             void *context)
{
    ASSERT_INODE_LOCKED(dir);
    struct listing listing = {
        .dir = dir, .bookmarks = bookmarks, .visit = visit, .context = context};
    if (cookie < COOKIE_FIRST_NAME) {
        uint32_t parent_ino;
        int err = dir_lookup(dir, name_of(".."), &parent_ino);
        if (err)
            return err;
        if (cookie == COOKIE_DOT)
            offer(&listing, &(struct dir_item){name_of("."), dir->ino, S_IFDIR, COOKIE_DOT_DOT});
        cookie = COOKIE_FIRST_NAME;
        offer(&listing, &(struct dir_item){name_of(".."), parent_ino, S_IFDIR, cookie});
    }
    return is_listed_by_hash(dir) ? resume_by_hash(listing, cookie)
                                  : list_by_offset(listing, cookie);
}

/* Leaves out the names of a lower hash, where that saves anything. */
static int visit_from(struct listing listing, uint32_t major)
{
    return is_listed_by_hash(listing.dir) ? list_by_hash(listing, start_of_major(major))
                                          : list_by_offset(listing, COOKIE_FIRST_NAME);
}

int dir_visit_names(struct inode *dir, dir_visitor *visit, void *context)
{
    return visit_from((struct listing){.dir = dir, .visit = visit, .context = context}, 0);
}

struct locked_search {
    struct name shown;
    uint32_t major;
    bool is_found;
};

static bool match_shown(void *context, const struct dir_item *item)
{
    struct locked_search *search = context;
    search->is_found = name_equals(item->name, search->shown);
    return !search->is_found && locked_name_major(item->name) <= search->major;
}

int dir_find_locked(struct inode *dir, struct name shown, struct dir_spot *spot)
{
    struct locked_search search = {shown, locked_name_major(shown), false};
    struct listing listing = {.dir = dir, .visit = match_shown, .context = &search, .stop = spot};
    int err = visit_from(listing, search.major & ~(uint32_t)HASH_CONTINUES);
    if (err || !search.is_found)
        dir_spot_release(spot);
    return err || search.is_found ? err : -ENOENT;
}

static bool note_any(void *context, const struct dir_item *item UNUSED)
{
    *(bool *)context = true;
    return false;
}

int dir_check_empty(struct inode *dir)
{
    bool has_any = false;
    int err = dir_visit_names(dir, note_any, &has_any);
    return !err && has_any ? -ENOTEMPTY : err;
}
