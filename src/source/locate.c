#include "source/locate.h"

#include "base/log.h"
#include "format/superblock.h"
#include "source/claim.h"

#include <blkid.h>
#include <stdio.h>
#include <sys/uio.h>

enum {
    BLKID_SECTOR_BYTES = 512
};

struct partition {
    unsigned number;
    uint64_t start_bytes;
    uint64_t size_bytes;
    bool holds_ext;
};

struct partition_table {
    struct partition *partitions;
    size_t count;
    size_t ext_count;
};

bool source_is_tag(const char *source)
{
    static const char *const tags[] = {"LABEL=", "UUID=", "PARTLABEL=", "PARTUUID="};
    for (size_t i = 0; i < ARRAY_LEN(tags); i++)
        if (strncmp(source, tags[i], strlen(tags[i])) == 0)
            return true;
    return false;
}

char *locate_source(const char *source)
{
    if (source_is_tag(source)) {
        char *path = blkid_evaluate_tag(source, NULL, NULL);
        if (!path)
            log_line("no device has %s; blkid lists those there are", source);
        return path;
    }
    char *resolved = descriptor_named_by(source) < 0 ? realpath(source, NULL) : NULL;
    return resolved ? resolved : must_strdup(source);
}

void peek_at(const struct device *device, uint64_t position, void *bytes, size_t count)
{
    memset(bytes, 0, count);
    if (preadv(device->claim_fds[0], &(struct iovec){bytes, count}, 1, position) < 0)
        memset(bytes, 0, count);
}

static bool ext_begins_at(const struct device *device, uint64_t position)
{
    struct ext2_super_block super;
    uint64_t at = device->superblock_at ? device->superblock_at : SUPERBLOCK_AT;
    peek_at(device, position + at, &super, sizeof(super));
    return superblock_has_magic(&super);
}

static void add_partitions(const struct device *device, blkid_partlist list,
                           struct partition_table *table)
{
    int count = blkid_partlist_numof_partitions(list);
    table->partitions = must_alloc((count > 0 ? count : 0) * sizeof(*table->partitions));
    for (int i = 0; i < count; i++) {
        blkid_partition found = blkid_partlist_get_partition(list, i);
        uint64_t start_bytes = blkid_partition_get_start(found) * BLKID_SECTOR_BYTES;
        /* A hybrid boot sector names the volume that it is part of. */
        if (blkid_partition_is_extended(found) || start_bytes == 0)
            continue;
        struct partition *partition = &table->partitions[table->count++];
        *partition = (struct partition){blkid_partition_get_partno(found), start_bytes,
                                        blkid_partition_get_size(found) * BLKID_SECTOR_BYTES,
                                        ext_begins_at(device, start_bytes)};
        table->ext_count += partition->holds_ext;
    }
}

/* An image does not say what sector size its table was made for. */
static struct partition_table read_table(const struct device *device)
{
    struct partition_table table = {0};
    const unsigned sector_sizes[] = {device->is_image ? 512 : device->lba_bytes, 4096};
    for (size_t i = 0; i < (device->is_image ? 2 : 1) && table.ext_count == 0; i++) {
        struct partition_table tried = {0};
        blkid_probe probe = blkid_new_probe();
        blkid_partlist list = NULL;
        if (probe && blkid_probe_set_device(probe, device->claim_fds[0], 0, 0) == 0 &&
            blkid_probe_set_sectorsize(probe, sector_sizes[i]) == 0)
            list = blkid_probe_get_partitions(probe);
        if (list)
            add_partitions(device, list, &tried);
        blkid_free_probe(probe);
        bool is_better = table.count == 0 || tried.ext_count > 0;
        free(is_better ? table.partitions : tried.partitions);
        if (is_better)
            table = tried;
    }
    return table;
}

static int refuse_with_candidates(const struct device *device, const struct partition_table *table,
                                  const char *problem)
{
    char list[512] = "";
    for (const struct partition *each = table->partitions; each < table->partitions + table->count;
         each++) {
        size_t used = strlen(list);
        if (each->holds_ext)
            snprintf(list + used, sizeof(list) - used, "%spartition=%u (%" PRIu64 " MiB)",
                     used ? " or " : "", each->number, each->size_bytes / MIB);
    }
    return log_failure(-EINVAL, "%s %s; %s%s", device->path, problem,
                       *list ? "give -o " : "no partition holds an ext volume", list);
}

static int narrow(struct device *device, const struct source_options *options, uint64_t start_bytes,
                  uint64_t size_bytes)
{
    if (start_bytes >= device->size_bytes)
        return log_failure(-EINVAL,
                           "%s ends before offset %" PRIu64
                           "; check the offset, and that the file is whole",
                           device->path, start_bytes);
    /* Only the host's page cache can make up for that. */
    bool is_cached = device->is_image && !options->direct_io;
    if (!is_cached && start_bytes % device->lba_bytes != 0)
        return log_failure(-EINVAL,
                           "%s needs an offset that is a multiple of %" PRIu32 "; check the offset",
                           device->path, device->lba_bytes);
    device->start_bytes = start_bytes;
    device->size_bytes = min_u64(size_bytes, device->size_bytes - start_bytes);
    return 0;
}

static int choose_partition(struct device *device, const struct partition_table *table,
                            const struct source_options *options)
{
    unsigned wanted = options->partition;
    if (!wanted && ext_begins_at(device, 0))
        return table->ext_count == 0
                   ? 0
                   : refuse_with_candidates(device, table,
                                            "has partitions, and also a volume at offset=0 that "
                                            "they may have replaced");
    if (!wanted && table->count == 0)
        return 0;
    if (!wanted && table->ext_count != 1)
        return refuse_with_candidates(device, table, "is a whole disk");
    for (const struct partition *each = table->partitions; each < table->partitions + table->count;
         each++) {
        if (wanted ? each->number == wanted : each->holds_ext) {
            device->partition = each->number;
            return narrow(device, options, each->start_bytes, each->size_bytes);
        }
    }
    if (table->count == 0)
        return log_failure(-EINVAL, "%s has no partitions; leave out partition=", device->path);
    return refuse_with_candidates(device, table, "has no such partition");
}

int locate_volume(struct device *device, const struct source_options *options)
{
    device->superblock_at = options->superblock_kib * KIB;
    int err;
    if (options->has_offset) {
        err = narrow(device, options, options->offset_bytes, UINT64_MAX);
    } else {
        struct partition_table table = read_table(device);
        err = choose_partition(device, &table, options);
        free(table.partitions);
    }
    /* Whoever gives sb= knows that something else may have overwritten the start. */
    bool is_ext = device->superblock_at || ext_begins_at(device, device->start_bytes);
    return err || is_ext ? err : refuse_foreign_format(device);
}
