/* What a volume's features and a directory's flags do to its names. */
#include "dir/internal.h"

/* Without the feature, the field is the high half of the name's length. */
uint8_t dir_entry_type(const struct inode *dir, mode_t mode)
{
    return dir->volume->geometry.has_file_types ? dir_type_of_mode(mode) : 0;
}

static bool folds_case(const struct inode *dir)
{
    return dir->record.flags & EXT4_CASEFOLD_FL;
}

struct name_hash dir_hash(const struct inode *dir, uint8_t version, struct name name)
{
    return hash_name(&dir->volume->geometry, version, folds_case(dir), name);
}

struct name_hash dir_entry_hash(const struct inode *dir, uint8_t version, const dir_entry *entry)
{
    if (!folds_case(dir) || !(dir->record.flags & EXT4_ENCRYPT_FL))
        return dir_hash(dir, version, dir_entry_name(entry));
    const uint32_t *stored = dir_entry_stored_hash(entry);
    return stored ? (struct name_hash){stored[0], stored[1]} : (struct name_hash){0};
}

bool dir_accepts_name(const struct inode *dir, struct name name)
{
    return !folds_case(dir) || !dir->volume->geometry.folds_only_utf8 || name_is_unicode(name);
}

dir_entry *dir_match(const struct inode *dir, struct page *leaf, struct name name)
{
    struct block_format format = dir_block_format(dir);
    dir_entry *entry = dir_leaf_find(&format, leaf->data, name);
    /* A name can fold to dots, since folding drops some characters. */
    if (entry || !folds_case(dir) || name_is_dots(name))
        return entry;
    while ((entry = dir_leaf_next(&format, leaf->data, entry)))
        if (!name_is_dots(dir_entry_name(entry)) &&
            name_equals_but_for_case(dir_entry_name(entry), name))
            break;
    return entry;
}
