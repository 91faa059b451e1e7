/* aiosctl remount: hands the daemon ext4's options, which the kernel drops from a remount. */
#include "commands.h"
#include "options/control.h"
#include "options/options.h"

int change_options(const char *mountpoint, char *options, bool only_checks)
{
    struct ext4_options given;
    if (!options_parse_remount(options, &given))
        return -EINVAL;
    struct control_remount message = {.only_checks = only_checks};
    if (strlen(options) >= sizeof(message.text))
        return log_failure(-E2BIG, "the list of options is too long");
    memcpy(message.text, options, strlen(options));

    int err = ask(mountpoint, CONTROL_REMOUNT, &message);
    /* The kernel's own flags need no answer from the daemon. */
    if (err)
        return ext4_options_set_anything(&given) ? cannot_ask(mountpoint, err) : 0;
    message.text[sizeof(message.text) - 1] = '\0';
    return *message.text ? log_failure(-EINVAL, "cannot remount %s: %s", mountpoint, message.text)
                         : 0;
}
