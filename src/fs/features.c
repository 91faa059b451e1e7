/* The feature gate: which volumes we can take on, and what to tell the owners of the rest. */
#include "fs/internal.h"

#include <e2p/e2p.h>

struct feature_word {
    int type;
    uint32_t present;
    uint32_t writable;
    uint32_t readable;
};

enum {
    /* Unknown compat features are, by their definition, safe to ignore. */
    COMPAT_WRITABLE = ~EXT2_FEATURE_COMPAT_EXCLUDE_BITMAP,
    INCOMPAT_WRITABLE = EXT2_FEATURE_INCOMPAT_FILETYPE | EXT3_FEATURE_INCOMPAT_RECOVER |
                        EXT2_FEATURE_INCOMPAT_META_BG | EXT3_FEATURE_INCOMPAT_EXTENTS |
                        EXT4_FEATURE_INCOMPAT_64BIT | EXT4_FEATURE_INCOMPAT_FLEX_BG |
                        EXT4_FEATURE_INCOMPAT_CSUM_SEED | EXT4_FEATURE_INCOMPAT_LARGEDIR |
                        EXT4_FEATURE_INCOMPAT_INLINE_DATA | EXT4_FEATURE_INCOMPAT_ENCRYPT |
                        EXT4_FEATURE_INCOMPAT_CASEFOLD | EXT4_FEATURE_INCOMPAT_EA_INODE |
                        EXT4_FEATURE_INCOMPAT_MMP,
    RO_COMPAT_WRITABLE = EXT2_FEATURE_RO_COMPAT_SPARSE_SUPER | EXT2_FEATURE_RO_COMPAT_LARGE_FILE |
                         EXT4_FEATURE_RO_COMPAT_HUGE_FILE | EXT4_FEATURE_RO_COMPAT_GDT_CSUM |
                         EXT4_FEATURE_RO_COMPAT_DIR_NLINK | EXT4_FEATURE_RO_COMPAT_EXTRA_ISIZE |
                         EXT4_FEATURE_RO_COMPAT_METADATA_CSUM |
                         EXT4_FEATURE_RO_COMPAT_ORPHAN_PRESENT | EXT4_FEATURE_RO_COMPAT_VERITY |
                         EXT4_FEATURE_RO_COMPAT_BIGALLOC | EXT4_FEATURE_RO_COMPAT_QUOTA |
                         EXT4_FEATURE_RO_COMPAT_PROJECT,
};

static void append_name(char *names, size_t capacity, const char *name)
{
    size_t used = strlen(names);
    snprintf(names + used, capacity - used, "%s%s", used ? ", " : "", name);
}

static void append_names(char *names, size_t capacity, int type, uint32_t mask)
{
    for (; mask != 0; mask &= mask - 1)
        append_name(names, capacity, e2p_feature2string(type, mask & -mask));
}

void fs_name_features(const struct ext2_super_block *super, char *names, size_t capacity)
{
    *names = '\0';
    append_names(names, capacity, E2P_FEATURE_COMPAT, super->s_feature_compat);
    append_names(names, capacity, E2P_FEATURE_INCOMPAT, super->s_feature_incompat);
    append_names(names, capacity, E2P_FEATURE_RO_INCOMPAT, super->s_feature_ro_compat);
}

int check_features(const struct device *device, struct fs_verdict *verdict, bool is_backup,
                   struct reason *refusal)
{
    const struct ext2_super_block *super = &verdict->super;
    const struct feature_word words[] = {
        {E2P_FEATURE_COMPAT, super->s_feature_compat, COMPAT_WRITABLE, ~COMPAT_WRITABLE},
        {E2P_FEATURE_INCOMPAT, super->s_feature_incompat, INCOMPAT_WRITABLE, 0},
        {E2P_FEATURE_RO_INCOMPAT, super->s_feature_ro_compat, RO_COMPAT_WRITABLE,
         ~RO_COMPAT_WRITABLE},
    };
    char refused[512] = "";
    char *read_only = verdict->read_only_features;
    for (const struct feature_word *word = words; word < words + ARRAY_LEN(words); word++) {
        append_names(refused, sizeof(refused), word->type,
                     word->present & ~(word->writable | word->readable));
        append_names(read_only, sizeof(verdict->read_only_features), word->type,
                     word->present & word->readable);
    }
    /* The Hurd's inodes keep other fields where ours have the high halves. */
    if (super->s_creator_os == EXT2_OS_HURD)
        append_name(read_only, sizeof(verdict->read_only_features), "the Hurd's inodes");
    if (superblock_has_external_journal(super) && !device->log_device)
        append_name(read_only, sizeof(verdict->read_only_features),
                    "an external journal that is not at hand (journal_path=)");
    if ((super->s_feature_ro_compat & EXT4_FEATURE_RO_COMPAT_BIGALLOC) &&
        !(super->s_feature_incompat & EXT3_FEATURE_INCOMPAT_EXTENTS))
        append_name(read_only, sizeof(verdict->read_only_features), "bigalloc without extents");
    if (super->s_rev_level > EXT2_DYNAMIC_REV)
        append_name(read_only, sizeof(verdict->read_only_features), "a revision above 1");
    /* A backup's descriptors are out of date. */
    if (is_backup)
        append_name(read_only, sizeof(verdict->read_only_features), "a backup superblock (sb=)");
    if ((super->s_feature_incompat & EXT4_FEATURE_INCOMPAT_CASEFOLD) &&
        super->s_encoding != EXT4_ENC_UTF8_12_1)
        append_name(refused, sizeof(refused), "casefold with an unknown encoding");
    if (*refused)
        return give_reason(refusal, -EOPNOTSUPP,
                           "uses %s, which aiosfs cannot handle; mount it with the kernel's ext4",
                           refused);
    return 0;
}
