#include "format/acl.h"

#include <linux/posix_acl.h>

enum {
    VERSION_BYTES = 4,
    SHORT_RULE_BYTES = 4,
    CLASSES = 3,
};

static const uint32_t VERSIONS[] = {[ACL_FORM_DISK] = 1, [ACL_FORM_XATTR] = 2};

static bool names_someone(uint16_t tag)
{
    return tag == ACL_USER || tag == ACL_GROUP;
}

static size_t rule_bytes(uint16_t tag, enum acl_form form)
{
    return form == ACL_FORM_DISK && !names_someone(tag) ? SHORT_RULE_BYTES
                                                        : sizeof(struct acl_rule);
}

static struct acl_rule *find_rule(const struct acl *acl, uint16_t tag)
{
    for (size_t i = 0; i < acl->count; i++)
        if (acl->rules[i].tag == tag)
            return (struct acl_rule *)&acl->rules[i];
    return NULL;
}

/* The rule behind the owner's, the group's or the others' three bits of the mode. */
static struct acl_rule *rule_of_class(const struct acl *acl, unsigned who)
{
    static const uint16_t tags[CLASSES] = {ACL_OTHER, ACL_MASK, ACL_USER_OBJ};
    struct acl_rule *rule = find_rule(acl, tags[who]);
    return rule || tags[who] != ACL_MASK ? rule : find_rule(acl, ACL_GROUP_OBJ);
}

struct acl *acl_parse(const uint8_t *bytes, size_t length, enum acl_form form)
{
    if (length < VERSION_BYTES || memcmp(bytes, &VERSIONS[form], VERSION_BYTES) != 0)
        return NULL;
    struct acl *acl = must_zalloc(sizeof(*acl) + length / SHORT_RULE_BYTES * sizeof(*acl->rules));
    size_t at = VERSION_BYTES;
    while (length - at >= SHORT_RULE_BYTES) {
        struct acl_rule rule = {.id = ACL_UNDEFINED_ID};
        memcpy(&rule, bytes + at, SHORT_RULE_BYTES);
        if (!is_power_of_two(rule.tag) || rule.tag > ACL_OTHER || rule.permissions > 7 ||
            rule_bytes(rule.tag, form) > length - at)
            break;
        if (names_someone(rule.tag))
            memcpy(&rule, bytes + at, sizeof(rule));
        acl->rules[acl->count++] = rule;
        at += rule_bytes(rule.tag, form);
    }
    if (at == length && find_rule(acl, ACL_USER_OBJ) && find_rule(acl, ACL_GROUP_OBJ) &&
        find_rule(acl, ACL_OTHER))
        return acl;
    free(acl);
    return NULL;
}

uint8_t *acl_serialise(const struct acl *acl, enum acl_form form, size_t *length)
{
    uint8_t *bytes = must_alloc(VERSION_BYTES + acl->count * sizeof(*acl->rules));
    memcpy(bytes, &VERSIONS[form], VERSION_BYTES);
    *length = VERSION_BYTES;
    for (size_t i = 0; i < acl->count; i++) {
        memcpy(bytes + *length, &acl->rules[i], rule_bytes(acl->rules[i].tag, form));
        *length += rule_bytes(acl->rules[i].tag, form);
    }
    return bytes;
}

bool acl_is_just_a_mode(const struct acl *acl)
{
    return acl->count == CLASSES;
}

mode_t acl_permissions(const struct acl *acl)
{
    mode_t mode = 0;
    for (unsigned who = 0; who < CLASSES; who++)
        mode |= rule_of_class(acl, who)->permissions << 3 * who;
    return mode;
}

void acl_set_permissions(struct acl *acl, mode_t mode)
{
    for (unsigned who = 0; who < CLASSES; who++)
        rule_of_class(acl, who)->permissions = mode >> 3 * who & 7;
}
