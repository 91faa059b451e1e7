#include "patch.h"

#include "drive.h"

static unsigned shift_of(const struct patch *patch, unsigned byte)
{
    return 8 * (patch->region->is_big_endian ? patch->width - 1 - byte : byte);
}

uint32_t patch_original(const struct base *base, const struct patch *patch)
{
    const uint8_t *bytes = base->image.bytes + patch->region->at + patch->offset;
    uint32_t value = 0;
    for (unsigned i = 0; i < patch->width; i++)
        value |= (uint32_t)bytes[i] << shift_of(patch, i);
    return value;
}

/* A bitmap is checked against its free count, which would hide its damage as a checksum does. */
static void store_byte(const struct region *region, size_t offset, uint8_t value)
{
    uint8_t *byte = drive_edit(region->at + offset, 1);
    if (region->free_count_at && offset < region->bytes)
        *(uint16_t *)drive_edit(region->free_count_at, sizeof(uint16_t)) +=
            __builtin_popcount(*byte) - __builtin_popcount(value);
    *byte = value;
}

void patch_apply(const struct base *base, const struct patch *patch)
{
    size_t room = base->geometry.block_bytes - patch->region->at % base->geometry.block_bytes;
    size_t offset = patch->offset;
    for (size_t done = 0; done <= patch->repeats && offset + patch->width <= room; done++) {
        for (unsigned i = 0; i < patch->width; i++)
            store_byte(patch->region, offset + i, patch->value >> shift_of(patch, i));
        offset += patch->stride;
    }
}

static bool parse_value(const struct base *base, const char *text, uint32_t *value)
{
    const char *name = strchr(text, '@');
    if (!name) {
        char *end;
        *value = strtoul(text, &end, 0);
        return *end == '\0';
    }
    const struct region *region = base_find_region(base, name + 1);
    if (region)
        *value = text[0] == 'i' ? region->ino : region->at / base->geometry.block_bytes;
    return region != NULL;
}

bool patch_parse(const struct base *base, const char *text, struct patch *patch)
{
    char name[64];
    char value[64];
    *patch = (struct patch){0};
    int fields = sscanf(text, "%63s %u %u %63s %u %u", name, &patch->offset, &patch->width, value,
                        &patch->repeats, &patch->stride);
    if ((fields != 4 && fields != 6) || !is_power_of_two(patch->width) || patch->width > 4)
        return false;
    patch->region = base_find_region(base, name);
    return patch->region && parse_value(base, value, &patch->value);
}

void patch_print(const struct patch *patch, FILE *out)
{
    fprintf(out, "'%s %u %u %#x", patch->region->name, patch->offset, patch->width,
            patch->value & UINT32_MAX >> (32 - 8 * patch->width));
    if (patch->repeats > 0)
        fprintf(out, " %u %u", patch->repeats, patch->stride);
    fputs("'", out);
}
