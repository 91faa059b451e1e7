#include "volumes.h"

#include "base/log.h"
#include "kernel.h"
#include "sealed.h"
#include "workload.h"

#include <stdio.h>
#include <sys/mount.h>

/* On a tmpfs of our own, which the kernel's mounts of the image then cover. */
#define OLD_FILES_FOLDER KERNEL_MOUNTPOINT

enum {
    FORMATS_PER_FAMILY = 4
};

size_t xattr_bytes;

/* Each with the smallest journal that there is, so that it wraps. */
static const struct family {
    const char *name;
    const char *formats[FORMATS_PER_FAMILY];
    bool has_old_files; /* since aiosfs itself makes nothing inline */
    bool has_xattr_inodes;
    bool has_sealed_files;
    bool is_only_read_by_kernel;
    bool is_not_for_e2fsck;
} FAMILIES[] = {
    {"ext4",
     {
         "-b 1024 -J size=1",
         "-b 4096 -J size=4",
         "-b 1024 -J size=1 -g 2048 -O orphan_file,metadata_csum_seed",
         "-b 2048 -J size=2 -O ^metadata_csum,^64bit",
     },
     .has_old_files = false},
    {"ext3",
     {
         "-t ext3 -b 1024 -J size=1",
         "-t ext3 -b 4096 -J size=4",
         "-t ext3 -b 1024 -J size=1 -g 2048 -O ^dir_index,^filetype",
         "-t ext3 -b 2048 -J size=2 -O uninit_bg,meta_bg,^resize_inode",
     },
     .has_old_files = false},
    {"inline_data",
     {
         "-b 1024 -J size=1 -O inline_data",
         "-b 4096 -J size=4 -O inline_data,fast_commit",
         "-t ext3 -b 1024 -J size=1 -O inline_data",
         "-b 2048 -J size=2 -I 512 -O inline_data,^metadata_csum",
     },
     .has_old_files = true},
    {"bigalloc",
     {
         "-b 1024 -J size=1 -O bigalloc -C 4096",
         "-b 4096 -J size=4 -O bigalloc,encrypt,verity -C 8192",
         "-b 1024 -J size=1 -O bigalloc,orphan_file -C 16384 -g 256",
         "-b 2048 -J size=2 -O bigalloc,^metadata_csum -C 8192",
     },
     .is_not_for_e2fsck = true},
    {"ea_inode",
     {
         "-b 1024 -J size=1 -O ea_inode",
         "-b 4096 -J size=4 -O ea_inode",
         "-t ext3 -b 1024 -J size=1 -g 2048 -O ea_inode",
         "-b 2048 -J size=2 -O ea_inode,bigalloc -C 4096",
     },
     .has_xattr_inodes = true,
     .is_not_for_e2fsck = true},
    {"quota",
     {
         "-b 1024 -J size=1 -O quota",
         "-b 4096 -J size=4 -O quota,project",
         "-t ext3 -b 1024 -J size=1 -g 2048 -O quota",
         "-b 2048 -J size=2 -O quota,project,orphan_file",
     },
     .is_only_read_by_kernel = true,
     .is_not_for_e2fsck = true},
    /* Without checksums, for hide_casefold(). */
    {"casefold",
     {
         "-b 1024 -J size=1 -O ^metadata_csum,casefold",
         "-b 4096 -J size=4 -O ^metadata_csum,casefold,encrypt,verity",
         "-t ext3 -b 1024 -J size=1 -O casefold,encrypt",
         "-b 2048 -J size=2 -O ^metadata_csum,casefold,verity",
     },
     .is_only_read_by_kernel = true},
    {"sealed",
     {
         "-b 1024 -J size=1 -O ^metadata_csum,encrypt,verity",
         "-b 4096 -J size=4 -O ^metadata_csum,encrypt,verity",
         "-b 1024 -J size=1 -g 2048 -O ^metadata_csum,encrypt,verity,orphan_file",
         "-b 2048 -J size=2 -O ^metadata_csum,encrypt,verity,fast_commit",
     },
     .has_sealed_files = true},
    /* The others would wait in real time before they take over. */
    {"mmp",
     {
         "-b 1024 -J size=1 -O mmp",
         "-b 4096 -J size=4 -O mmp,metadata_csum_seed",
         "-t ext3 -b 1024 -J size=1 -O mmp",
         "-b 2048 -J size=2 -O mmp,fast_commit",
     },
     .is_only_read_by_kernel = true,
     .is_not_for_e2fsck = true},
};

const struct family *family_named(const char *name)
{
    for (size_t i = 0; i < ARRAY_LEN(FAMILIES); i++)
        if (strcmp(FAMILIES[i].name, name) == 0)
            return &FAMILIES[i];
    return NULL;
}

bool family_suits_kernel(const struct family *family)
{
    return !family->is_only_read_by_kernel;
}

bool family_suits_e2fsck(const struct family *family)
{
    return !family->is_not_for_e2fsck;
}

int family_prepare(const struct family *family)
{
    xattr_bytes = family->has_xattr_inodes ? MAX_XATTR_BYTES : 600;
    if (family->has_old_files && (mount("none", OLD_FILES_FOLDER, "tmpfs", 0, NULL) != 0 ||
                                  !workload_make_old_files(OLD_FILES_FOLDER)))
        return log_failure(-errno, "cannot make the old files: %s", strerror(errno));
    return 0;
}

void family_format(const struct family *family, struct image *image, unsigned seed,
                   unsigned volume_number)
{
    char options[256];
    snprintf(options, sizeof(options),
             "%s%s -m 0 -N 512 -U %08x-%04x-4000-8000-000000000000 "
             "-E nodiscard,lazy_journal_init=1,hash_seed=%08x-0000-4000-8000-000000000001",
             family->formats[seed % FORMATS_PER_FAMILY],
             family->has_old_files ? " -d " OLD_FILES_FOLDER : "", seed, volume_number, seed);
    image_format(image, options);
    if (family->has_sealed_files)
        sealed_make(image);
}
