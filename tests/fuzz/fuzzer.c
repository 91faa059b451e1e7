/* libFuzzer's entry points. It passes on flags with two dashes, so --target=NAME is ours. */
#include "input.h"

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t max_size, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t max_size, unsigned seed);

static unsigned structures;

int LLVMFuzzerInitialize(const int *argc, char ***argv)
{
    static const char flag[] = "--target=";
    for (int i = 1; i < *argc; i++)
        if (strncmp((*argv)[i], flag, strlen(flag)) == 0)
            structures = target_structures((*argv)[i] + strlen(flag));
    if (!structures) {
        fputs("--target=NAME is missing or unknown; tools/fuzz --help lists the names\n", stderr);
        exit(EXIT_FAILURE);
    }
    for (unsigned index = 0; index < BASE_COUNT; index++)
        base_get(index);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct trial trial;
    input_decode(structures, bytes, size, &trial);
    trial_run(&trial);
    return 0;
}

static uint32_t below(unsigned *seed, uint32_t limit)
{
    return rand_r(seed) % limit;
}

/* Checks go wrong at edges: near zero from either side, and near powers of two. */
static uint32_t edgy_value(unsigned *seed)
{
    switch (below(seed, 4)) {
    case 0:
        return below(seed, 5) - 2;
    case 1:
        return below(seed, 33) - 8;
    case 2:
        return (1U << below(seed, 32)) + below(seed, 3) - 1;
    default:
        return (uint32_t)rand_r(seed) >> below(seed, 24);
    }
}

static void change_value(struct input_patch *patch, unsigned *seed)
{
    patch->source = below(seed, 4) == 0 ? VALUE_ITSELF : below(seed, VALUE_SOURCES);
    patch->value = patch->source > VALUE_ADDED ? (uint32_t)rand_r(seed) : edgy_value(seed);
    patch->width_shift = patch->source >= VALUE_BLOCK ? 2 : below(seed, 3);
    patch->repeats = below(seed, 16) == 0 ? rand_r(seed) : 0;
    patch->stride_words = rand_r(seed);
}

static size_t input_write(const struct input *input, size_t count, uint8_t *bytes, size_t max_size)
{
    size_t size = min_u64((const uint8_t *)&input->patches[count] - &input->base, max_size);
    memcpy(bytes, input, size);
    return size;
}

/* Whole patches come and go: a byte inserted at random would scramble all that follow it. */
size_t LLVMFuzzerCustomMutator(uint8_t *bytes, size_t size, size_t max_size, unsigned seed)
{
    struct input input;
    size_t count = input_read(bytes, size, &input);
    struct input_patch *some = &input.patches[count ? below(&seed, count) : 0];
    uint32_t choice = below(&seed, 16);
    if (choice == 0) {
        input.base = rand_r(&seed);
    } else if (choice == 1) {
        input.options = rand_r(&seed) & ~(below(&seed, 4) ? READ_ONLY : 0);
    } else if (choice < 4) {
        input.first_step = rand_r(&seed);
    } else if (choice < 8 && count > 0) {
        *some = input.patches[--count];
    } else if (choice < 11 && count > 0) {
        change_value(some, &seed);
    } else if (count < MAX_PATCHES) {
        /* Fields of one structure often have to be wrong together. */
        uint16_t region = choice == 15 && count > 0 ? some->region : rand_r(&seed);
        input.patches[count] = (struct input_patch){.region = region, .offset = rand_r(&seed)};
        change_value(&input.patches[count++], &seed);
    }
    return input_write(&input, count, bytes, max_size);
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t max_size, unsigned seed)
{
    struct input input;
    struct input donor;
    size_t count = input_read(first, first_size, &input);
    size_t donor_count = input_read(second, second_size, &donor);
    if (donor_count > 0 && count < MAX_PATCHES)
        input.patches[count++] = donor.patches[below(&seed, donor_count)];
    return input_write(&input, count, out, max_size);
}
