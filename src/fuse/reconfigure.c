#include "fuse/server.h"

void reconfigure_init(struct server *server)
{
    mount_flags_read(server->mount, &server->reconfiguration.shown);
}

/* Only changes count, since an ordinary user's mount cannot show all that it was given. */
static void take_changed_flags(struct server *server, struct fs_config *config)
{
    struct mount_flags *before = &server->reconfiguration.shown;
    struct mount_flags now = *before;
    mount_flags_read(server->mount, &now);
    /* After an unmount, another volume may have our number. */
    if (!server_is_connected(server))
        return;
    if (now.atime != before->atime)
        config->atime = now.atime;
    if (now.skips_directory_atime != before->skips_directory_atime)
        config->skips_directory_atime = now.skips_directory_atime;
    if (now.syncs_directories != before->syncs_directories)
        config->syncs_directories = now.syncs_directories;
    *before = now;
}

void reconfigure_follow_flags(struct server *server)
{
    pthread_mutex_lock(&server->reconfiguration.mutex);
    take_changed_flags(server, &server->options->fs);
    fs_reconfigure(server->fs, &server->options->fs);
    pthread_mutex_unlock(&server->reconfiguration.mutex);
}

static void change_options(struct server *server, const struct ext4_options *given,
                           bool only_checks, struct reason *refusal)
{
    pthread_mutex_lock(&server->reconfiguration.mutex);
    struct fs_config wanted = server->options->fs;
    ext4_options_apply(given, &wanted);
    if (fs_can_reconfigure(server->fs, &wanted, refusal) == 0 && !only_checks)
        fs_config_take_changeable(&server->options->fs, &wanted);
    pthread_mutex_unlock(&server->reconfiguration.mutex);
}

struct reason reconfigure_options(struct server *server, char *list, bool only_checks)
{
    struct reason refusal = {0};
    struct ext4_options given;
    if (options_parse_remount(list, &given))
        change_options(server, &given, only_checks, &refusal);
    else
        give_reason(&refusal, -EINVAL, "its daemon does not take these options; see its log");
    reconfigure_follow_flags(server);
    return refusal;
}
