#include "sealed.h"

#include "fs/internal.h"

#include <ext2fs/ext2_ext_attr.h>
#include <stdio.h>

enum {
    FILES = 6,
    FILE_BYTES = 9000,
    /* A verity file keeps its tree in blocks past its end. */
    VERITY_SIZE = 2000,
    USER_XATTRS = 1,
    ENCRYPTION_XATTRS = 9,
};

/* Version 1, AES-256-XTS for contents and AES-256-CTS for names, and then a key's id and a nonce.
 */
static const uint8_t CONTEXT[28] = {1, 1, 4, 0, 'k', 'e', 'y'};

static void mark_encrypted(FILE *script, const char *path, const struct image *context)
{
    fprintf(script, "sif %s flags %#x\nea_set -f %s %s user.c\n", path,
            EXT4_EXTENTS_FL | EXT4_ENCRYPT_FL, context->path, path);
}

/* debugfs has no name for that space of xattrs. */
static void move_contexts(struct image *image)
{
    for (size_t at = 0; at < image->size - sizeof(struct ext2_ext_attr_entry); at += 4) {
        struct ext2_ext_attr_entry *entry = (void *)(image->bytes + at);
        if (entry->e_name_len == 1 && entry->e_name_index == USER_XATTRS &&
            entry->e_value_size == sizeof(CONTEXT) && *(char *)(entry + 1) == 'c')
            entry->e_name_index = ENCRYPTION_XATTRS;
    }
}

void sealed_make(struct image *image)
{
    struct image contents;
    struct image context;
    struct image commands;
    image_create(&contents, FILE_BYTES);
    memset(contents.bytes, 's', FILE_BYTES);
    image_create(&context, sizeof(CONTEXT));
    memcpy(context.bytes, CONTEXT, sizeof(CONTEXT));
    image_create(&commands, 1);

    FILE *script = fopen(commands.path, "we");
    ASSERT(script);
    fputs("mkdir verity\nmkdir encrypted\n", script);
    char text[128];
    for (unsigned number = 0; number < FILES; number++) {
        fprintf(script, "write %s verity/%u\nsif verity/%u size %d\nsif verity/%u flags %#x\n",
                contents.path, number, number, VERITY_SIZE, number,
                EXT4_EXTENTS_FL | EXT4_VERITY_FL);
        snprintf(text, sizeof(text), "encrypted/%016u", number);
        fprintf(script, "write %s %s\n", contents.path, text);
        mark_encrypted(script, text, &context);
    }
    mark_encrypted(script, "encrypted", &context);
    ASSERT(fclose(script) == 0);
    snprintf(text, sizeof(text), "debugfs -w -f %s", commands.path);
    ASSERT(image_run(image, text, 0) == 0);
    move_contexts(image);
    image_destroy(&commands);
    image_destroy(&context);
    image_destroy(&contents);
}

static bool take_file_name(void *name, const struct dir_item *item)
{
    if (item->name.text[0] != '.')
        snprintf(name, NAME_MAX + 1, "%.*s", (int)item->name.length, item->name.text);
    return !*(char *)name;
}

int sealed_remove_one(struct fs *fs, bool is_encrypted)
{
    if (fs->volume.geometry.foreign_inode_flags & EXT4_VERITY_FL)
        return 0;
    const char *folder_name = is_encrypted ? "encrypted" : "verity";
    struct fs_entry folder;
    int err = fs_lookup(fs_root(fs), folder_name, &folder);
    if (err)
        return err == -ENOENT ? 0 : err;
    char name[NAME_MAX + 1] = "";
    err = fs_readdir(fs, folder.inode, 0, take_file_name, name);
    if (!err)
        err = *name ? fs_unlink(fs, folder.inode, name) : fs_rmdir(fs, fs_root(fs), folder_name);
    fs_forget(fs, folder.inode, 1);
    /* Another actor may have come first. */
    return err == -ENOENT ? 0 : err;
}
