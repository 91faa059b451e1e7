#include "format/locked_name.h"

#include <sha2.h>

enum {
    /* Further bytes are replaced by their SHA-256. */
    SHOWN_BYTES = 149,
    DIGIT_BITS = 6,
};

static const char DIGITS[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";

struct name locked_name_encode(struct name encrypted, struct name_hash hash, char *text)
{
    uint8_t bytes[sizeof(hash) + SHOWN_BYTES + SHA256_DIGEST_LENGTH + 1] = {0};
    uint8_t *end = mempcpy(mempcpy(bytes, &hash, sizeof(hash)), encrypted.text,
                           min_u64(encrypted.length, SHOWN_BYTES));
    if (encrypted.length > SHOWN_BYTES) {
        SHA2_CTX digest;
        SHA256Init(&digest);
        SHA256Update(&digest, (const uint8_t *)encrypted.text + SHOWN_BYTES,
                     encrypted.length - SHOWN_BYTES);
        SHA256Final(end, &digest);
        end += SHA256_DIGEST_LENGTH;
    }
    size_t length = 0;
    for (size_t bit = 0; bit < 8 * (size_t)(end - bytes); bit += DIGIT_BITS) {
        unsigned pair = bytes[bit / 8] << 8 | bytes[bit / 8 + 1];
        text[length++] = DIGITS[pair >> (16 - DIGIT_BITS - bit % 8) & 63];
    }
    return (struct name){text, length};
}

uint32_t locked_name_major(struct name shown)
{
    const size_t digits = div_round_up(32, DIGIT_BITS);
    uint64_t bits = 0;
    for (size_t i = 0; i < digits && i < shown.length; i++)
        bits = bits << DIGIT_BITS | (strchrnul(DIGITS, shown.text[i]) - DIGITS);
    return __builtin_bswap32(bits >> (digits * DIGIT_BITS - 32));
}
