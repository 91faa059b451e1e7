/* How Linux shows an encrypted name while it has no key: its hash and its bytes, in base64url. */
#pragma once

#include "format/htree_node.h"

/* Writes at most EXT2_NAME_LEN characters to `text`, and no terminator. */
struct name locked_name_encode(struct name encrypted, struct name_hash hash, char *text);
/* The major hash that such a name begins with. Meaningless for any other name. */
uint32_t locked_name_major(struct name shown);
