#include "input.h"

#include "exercise.h"

unsigned target_structures(const char *name)
{
    static const struct {
        const char *name;
        unsigned structures;
    } targets[] = {
        {"superblock", SUPERBLOCK},
        {"descriptors", DESCRIPTORS},
        {"inodes", INODES},
        {"extents", EXTENTS},
        {"directories", DIRECTORIES},
        {"xattrs", XATTRS},
        {"journal", JOURNAL},
        {"fast-commits", FAST_COMMITS},
        {"features", FEATURES},
        {"mixed", ~0U},
        {"external-journal", JOURNAL | LOG_DEVICE},
    };
    for (size_t i = 0; i < ARRAY_LEN(targets); i++)
        if (strcmp(name, targets[i].name) == 0)
            return targets[i].structures;
    return 0;
}

size_t input_read(const uint8_t *bytes, size_t size, struct input *input)
{
    *input = (struct input){0};
    size = min_u64(size, sizeof(*input));
    if (size > 0)
        memcpy(input, bytes, size);
    return (size - min_u64(size, offsetof(struct input, patches))) / sizeof(struct input_patch);
}

static const struct region *pick_region(const struct base *base, unsigned structures, size_t number)
{
    size_t count = 0;
    for (size_t i = 0; i < base->region_count; i++)
        count += (base->regions[i].structures & structures) != 0;
    ASSERT(count > 0);
    number %= count;
    const struct region *region = base->regions;
    while (!(region->structures & structures) || number-- > 0)
        region++;
    return region;
}

static struct patch decode_patch(const struct base *base, unsigned structures,
                                 const struct input_patch *raw)
{
    struct patch patch = {
        .region = pick_region(base, structures, raw->region),
        .width = 1U << raw->width_shift % 3,
        .value = raw->value,
        .repeats = raw->repeats,
        .stride = 4 * (1 + raw->stride_words % 4),
    };
    patch.offset = raw->offset % patch.region->bytes / patch.width * patch.width;
    const struct region *named = &base->regions[raw->value % base->region_count];
    switch (raw->source % VALUE_SOURCES) {
    case VALUE_ADDED:
        patch.value += patch_original(base, &patch);
        break;
    case VALUE_FLIPPED:
        patch.value = patch_original(base, &patch) ^ 1U << raw->value % (8 * patch.width);
        break;
    case VALUE_BLOCK:
        patch.value = named->at / base->geometry.block_bytes;
        break;
    case VALUE_INODE:
        patch.value = named->ino;
        break;
    default:
        break;
    }
    return patch;
}

void input_decode(unsigned structures, const uint8_t *bytes, size_t size, struct trial *trial)
{
    struct input input;
    trial->patch_count = input_read(bytes, size, &input);
    trial->base =
        structures == FAST_COMMITS ? base_named("fast") : base_get(input.base % BASE_COUNT);
    if (structures == FEATURES)
        trial->base = base_named("features");
    trial->first_step = input.first_step % EXERCISE_STEPS;
    trial->options = input.options & ALL_OPTIONS;
    /* Replay would mend some of the other targets' damage. */
    if (!(structures & JOURNAL))
        trial->options &= ~DIRTY_LOG;
    if (structures == JOURNAL || structures == FAST_COMMITS)
        trial->options |= DIRTY_LOG;
    if (structures == (JOURNAL | LOG_DEVICE)) {
        trial->base = base_named("4k");
        trial->options |= EXTERNAL_LOG;
    }
    for (size_t i = 0; i < trial->patch_count; i++)
        trial->patches[i] = decode_patch(trial->base, structures, &input.patches[i]);
}
