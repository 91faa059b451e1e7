/* What a source is, when it is no ext volume, and what to do with it. */
#include "base/log.h"
#include "source/locate.h"

#include <blkid.h>

#define MAGIC(text) text, sizeof(text) - 1
#define CONVERT "convert it with qemu-img convert -O raw"

/* Containers, which libblkid does not know. */
static const struct {
    size_t at;
    const char *magic;
    size_t length;
    const char *what;
    const char *remedy;
} CONTAINERS[] = {
    {0, MAGIC("QFI\xfb"), "a qcow2 image", CONVERT},
    {0, MAGIC("KDMV"), "a VMDK image", CONVERT},
    {0, MAGIC("# Disk DescriptorFile"), "a VMDK image", CONVERT},
    {0, MAGIC("vhdxfile"), "a VHDX image", CONVERT},
    {0, MAGIC("conectix"), "a VHD image", CONVERT},
    {64, MAGIC("\x7f\x10\xda\xbe"), "a VDI image", CONVERT},
    {0, MAGIC("\x3a\xff\x26\xed"), "an Android sparse image", "convert it with simg2img"},
    {0,
     MAGIC("\xfd"
           "7zXZ\0"),
     "compressed with xz", "unpack it with unxz"},
    {0, MAGIC("\x1f\x8b\x08"), "compressed with gzip", "unpack it with gunzip"},
    {0, MAGIC("\x28\xb5\x2f\xfd"), "compressed with zstd", "unpack it with unzstd"},
    {0, MAGIC("BZh"), "compressed with bzip2", "unpack it with bunzip2"},
    {0, MAGIC("\x04\x22\x4d\x18"), "compressed with lz4", "unpack it with unlz4"},
    {0, MAGIC("PK\x03\x04"), "a zip archive", "unpack it with unzip"},
    {0, MAGIC("7z\xbc\xaf\x27\x1c"), "a 7z archive", "unpack it with 7z x"},
    {257, MAGIC("ustar"), "a tar archive", "unpack it with tar -x"},
    {32, MAGIC("SIF_MAGIC"), "a SIF container", "give the offset= that apptainer sif list shows"},
    {0, MAGIC("LUKS\xba\xbe"), "encrypted with LUKS",
     "open it with cryptsetup, and mount the device that gives"},
};

static int refuse_known_to_blkid(const struct device *device)
{
    blkid_probe probe = blkid_new_probe();
    const char *type = NULL;
    const char *usage = "";
    if (probe &&
        blkid_probe_set_device(probe, device->claim_fds[0], device->start_bytes,
                               device->size_bytes) == 0 &&
        blkid_probe_set_superblocks_flags(probe, BLKID_SUBLKS_TYPE | BLKID_SUBLKS_USAGE) == 0 &&
        blkid_do_safeprobe(probe) == 0) {
        blkid_probe_lookup_value(probe, "TYPE", &type, NULL);
        blkid_probe_lookup_value(probe, "USAGE", &usage, NULL);
    }
    const char *remedy = "check the path";
    if (strcmp(usage, "filesystem") == 0)
        remedy = "mount it with that filesystem's own driver";
    else if (strcmp(usage, "raid") == 0 || strcmp(usage, "crypto") == 0)
        remedy = "activate it with its own tools, and mount the device that gives";
    int err = type ? log_failure(-EINVAL, "%s is not an ext4 volume but %s; %s", device->path, type,
                                 remedy)
                   : 0;
    blkid_free_probe(probe);
    return err;
}

int refuse_foreign_format(const struct device *device)
{
    uint8_t start[512];
    peek_at(device, device->start_bytes, start, sizeof(start));
    for (size_t i = 0; i < ARRAY_LEN(CONTAINERS); i++)
        if (memcmp(start + CONTAINERS[i].at, CONTAINERS[i].magic, CONTAINERS[i].length) == 0)
            return log_failure(-EINVAL, "%s is not an ext4 volume but %s; %s", device->path,
                               CONTAINERS[i].what, CONTAINERS[i].remedy);
    return refuse_known_to_blkid(device);
}
