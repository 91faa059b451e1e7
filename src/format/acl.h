/* POSIX ACLs, in ext4's form and in the longer one of the xattr system calls. */
#pragma once

#include "base/util.h"

#include <sys/types.h>

enum acl_form {
    ACL_FORM_DISK,
    ACL_FORM_XATTR,
};

struct acl_rule {
    uint16_t tag;
    uint16_t permissions;
    uint32_t id;
};

struct acl {
    size_t count;
    struct acl_rule rules[];
};

/* NULL if the bytes are not an ACL. Free the result with free(). */
struct acl *acl_parse(const uint8_t *bytes, size_t length, enum acl_form form);
uint8_t *acl_serialise(const struct acl *acl, enum acl_form form, size_t *length);

/* True if a mode says all that the ACL does. */
bool acl_is_just_a_mode(const struct acl *acl);
/* The nine permission bits that mirror the ACL. */
mode_t acl_permissions(const struct acl *acl);
void acl_set_permissions(struct acl *acl, mode_t mode);
