/* The feature gate: which volumes we can take on, and what to tell the owners of the rest. */
#include "base/log.h"
#include "fs/internal.h"

#include <e2p/e2p.h>

struct feature_word {
    int type;
    uint32_t present;
    uint32_t needed;
    uint32_t refused;
};

enum {
    /* The kernel's fast commits would be skipped by our replay; the others move the backups. */
    COMPAT_REFUSED = EXT4_FEATURE_COMPAT_FAST_COMMIT | EXT4_FEATURE_COMPAT_SPARSE_SUPER2 |
                     EXT2_FEATURE_COMPAT_EXCLUDE_BITMAP,
    INCOMPAT_NEEDED = EXT2_FEATURE_INCOMPAT_FILETYPE | EXT3_FEATURE_INCOMPAT_EXTENTS,
    INCOMPAT_KNOWN = INCOMPAT_NEEDED | EXT3_FEATURE_INCOMPAT_RECOVER | EXT4_FEATURE_INCOMPAT_64BIT |
                     EXT4_FEATURE_INCOMPAT_FLEX_BG | EXT4_FEATURE_INCOMPAT_CSUM_SEED,
    RO_COMPAT_KNOWN = EXT2_FEATURE_RO_COMPAT_SPARSE_SUPER | EXT2_FEATURE_RO_COMPAT_LARGE_FILE |
                      EXT4_FEATURE_RO_COMPAT_HUGE_FILE | EXT4_FEATURE_RO_COMPAT_DIR_NLINK |
                      EXT4_FEATURE_RO_COMPAT_EXTRA_ISIZE | EXT4_FEATURE_RO_COMPAT_METADATA_CSUM |
                      EXT4_FEATURE_RO_COMPAT_ORPHAN_PRESENT,
};

static void append_names(char *names, size_t capacity, int type, uint32_t mask)
{
    for (; mask != 0; mask &= mask - 1) {
        size_t used = strlen(names);
        snprintf(names + used, capacity - used, "%s%s", used ? ", " : "",
                 e2p_feature2string(type, mask & -mask));
    }
}

int check_features(const struct device *device, const struct ext2_super_block *super)
{
    const struct feature_word words[] = {
        {E2P_FEATURE_COMPAT, super->s_feature_compat, EXT3_FEATURE_COMPAT_HAS_JOURNAL,
         COMPAT_REFUSED},
        {E2P_FEATURE_INCOMPAT, super->s_feature_incompat, INCOMPAT_NEEDED, ~INCOMPAT_KNOWN},
        {E2P_FEATURE_RO_INCOMPAT, super->s_feature_ro_compat, 0, ~RO_COMPAT_KNOWN},
    };
    char refused[512] = "";
    char missing[128] = "";
    for (const struct feature_word *word = words; word < words + ARRAY_LEN(words); word++) {
        append_names(refused, sizeof(refused), word->type, word->present & word->refused);
        append_names(missing, sizeof(missing), word->type, ~word->present & word->needed);
    }
    if (!*refused && super->s_journal_inum == 0 && !*missing)
        snprintf(refused, sizeof(refused), "an external journal (journal_dev)");
    if (*refused)
        return log_failure(-EOPNOTSUPP,
                           "%s uses %s, which aiosfs cannot handle; mount it with the "
                           "kernel's ext4",
                           device->path, refused);
    if (*missing)
        return log_failure(-EOPNOTSUPP,
                           "%s lacks %s, which aiosfs needs; mount it with the "
                           "kernel's ext4, or add that with tune2fs -O",
                           device->path, missing);
    return 0;
}
