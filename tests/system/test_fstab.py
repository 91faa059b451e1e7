"""An ext4 line in fstab works when only its type is changed: mount(8)'s options, remounts, fsck."""

import errno
import os

import pytest

from harness.calls import fails_with, fsync_path
from harness.host import MIB, mounts
from harness.sandbox import with_helpers

FLAGS = {"ro", "nosuid", "nodev", "noexec", "nosymfollow", "sync", "dirsync"}
FLAGS |= {"noatime", "relatime", "nodiratime"}

LINES = """
    defaults,nofail,_netdev,noauto,comment=x,x-systemd.automount,X-mount.mkdir,helper=x,loop
    lazytime,nolazytime,iversion,noiversion,silent,loud,mand,nomand,nouser,nousers,noowner,nogroup
    user users,exec owner group,suid
    nosymfollow nosymfollow,symfollow
    noatime,nodiratime strictatime,nodiratime,diratime norelatime noatime,nostrictatime
    strictatime,atime noatime,atime sync,async dirsync,sync,async
"""


def flags_of(root):
    return FLAGS & set(mounts()[root]["options"])


def assert_kernels_flags(lab, options, ours):
    image = lab.image(16 * MIB)
    with lab.kernel(image, options) as root:
        expected = flags_of(root)
    # Only once it has returned are all the flags set.
    mount = lab.mount(image, ours, background=True)
    assert flags_of(mount.root) == expected
    mount.unmount()


@pytest.mark.parametrize("options", LINES.split())
def test_the_mount_has_the_kernels_flags(lab, options):
    assert_kernels_flags(lab, options, f"kernel,{options}")


@pytest.mark.parametrize("option", ["nosuid", "nodev", "user", "owner"])
def test_the_kernel_option_undoes_no_restriction(lab, option):
    """mount(8) moves its own flags in front of a filesystem's options."""
    assert_kernels_flags(lab, option, f"{option},kernel")


def test_a_quoted_value_may_hold_commas(lab):
    mount = lab.mount(lab.image(), 'x-label="s0:c1,ro",noexec')
    assert flags_of(mount.root) & {"ro", "noexec"} == {"noexec"}


@pytest.mark.parametrize(("options", "commits"), [("sync,async", False), ("dirsync,async", True)])
def test_async_takes_back_only_sync(lab, options, commits):
    mount = lab.mount_on("device", lab.image(), f"commit=600,{options}")
    fsync_path(mount.root)
    before = mount.counters()["commits"]
    for number in range(200):
        (mount.root / str(number)).mkdir()
    assert (mount.counters()["commits"] - before >= 200) == commits


def test_nosymfollow(lab, medium):
    def check(root):
        assert os.readlink(root / "link") == "lost+found"
        with fails_with(errno.ELOOP):
            os.listdir(root / "link")

    image = lab.image()
    with lab.kernel(image, "nosymfollow") as root:
        (root / "link").symlink_to("lost+found")
        check(root)
    mount = lab.mount_on(medium, image, "nosymfollow")
    check(mount.root)
    lab.verify(mount)


@pytest.mark.parametrize("kind", ["image", "device"])
def test_nosymfollow_reaches_the_copies_of_a_shared_mount(lab, sandbox, kind):
    image = lab.image()
    script = f"""
        mkdir -p here/mnt there
        mount --bind here here
        mount --make-shared here
        mount --bind here there
        aiosfs {lab.loop(image) if kind == "device" else image} here/mnt -o nosymfollow
        ln -s lost+found here/mnt/link
        test -L there/mnt/link
        denied ls here/mnt/link/
        denied ls there/mnt/link/
        aiosctl umount here/mnt
        denied findmnt there/mnt
    """
    sandbox.run(script, wrapper="")
    image.assert_clean()


def test_an_ordinary_users_options(lab, sandbox):
    sandbox.take(lab.image())
    script = """
        aiosfs image mnt -o defaults,user,lazytime,strictatime,nodiratime,mand,grpid,nobarrier
        findmnt -no OPTIONS mnt | grep -q noexec
        aiosctl remount mnt -o nogrpid
        aiosctl umount mnt
        # That depends on the version of libfuse, but the mount must never lack the flag.
        if aiosfs image mnt -o nosymfollow 2>refusal; then
            findmnt -no OPTIONS mnt | grep -q nosymfollow
            aiosctl umount mnt
        else
            grep -q 'nosymfollow cannot be honoured' refusal
        fi
        denied findmnt mnt
        unshare -Urm sh -ec '
            aiosfs image mnt -o nosymfollow
            findmnt -no OPTIONS mnt | grep -q nosymfollow
            aiosctl umount mnt'
    """
    sandbox.run(script)


def on_both_types(lab, sandbox, stage, options, script):
    """Run `script` with each type in fstab. It must print the same, which is returned."""
    outputs = []
    for kind in ("ext4", "fuse.aiosfs"):
        image = lab.image(32 * MIB)
        device = lab.loop(image)
        (sandbox.folder / "fstab").write_text(
            f"{device} {sandbox.folder}/mnt {kind} {options} 0 2\n"
            f"{sandbox.folder}/absent {sandbox.folder}/bin {kind} nofail 0 0\n"
        )
        prepare = f"""{with_helpers(stage)}
            export LIBMOUNT_FSTAB=$PWD/fstab FSTAB_FILE=$PWD/fstab DEVICE={device}
        """
        outputs.append(sandbox.run(script, wrapper="", prepare=prepare).stdout)
        image.assert_clean()
    assert outputs[1] == outputs[0]
    return outputs[0].split()


@pytest.mark.parametrize(
    "options",
    [
        "defaults,errors=remount-ro,debug,noinit_itable,stripe=32,data=writeback,lazytime,mand",
        'owner,suid,nosymfollow,strictatime,context="system_u:object_r:tmp_t:s0:c1,c2"',
        "user,exec,noatime,nodiratime",
    ],
)
def test_a_line_mounts_and_remounts(lab, sandbox, stage, options):
    script = """
        mount -a
        findmnt -no VFS-OPTIONS mnt
        mount -o remount,ro mnt
        findmnt -no VFS-OPTIONS mnt
        mount -o remount,rw mnt
        touch mnt/file
        umount mnt
    """
    assert on_both_types(lab, sandbox, stage, options, script)[1].startswith("ro")


def test_a_remount_changes_ext4s_options(lab, sandbox, stage):
    script = """
        group_of_new() { touch mnt/$1; stat -c %g mnt/$1; }
        mount mnt
        chgrp 77 mnt
        group_of_new first
        mount -o remount,grpid,commit=1 mnt
        group_of_new second
        mount -o remount,ro mnt
        mount -o remount,rw,minixdf,max_dir_size_kb=4 mnt
        group_of_new third
        stat -fc %b mnt
        denied touch mnt/$(printf %0200d 0){1..30}
        rm mnt/0*
        for bad in data=journal commit=soon dax; do
            denied mount -o remount,noexec,nogrpid,$bad mnt
        done
        findmnt -no OPTIONS mnt | denied grep noexec
        group_of_new fourth
        mount -o remount,nogrpid mnt
        group_of_new fifth
        umount mnt
    """
    output = on_both_types(lab, sandbox, stage, "data=ordered", script)
    assert output == ["0", "77", "77", "8192", "77", "0"]


def test_a_remount_changes_how_access_times_are_kept(lab, sandbox, stage):
    script = """
        mount mnt
        for mode in strictatime noatime relatime strictatime,nodiratime; do
            mount -o remount,$mode mnt
            mkdir mnt/$mode{-old,-new}
            touch -ad @1000 mnt/$mode-old
            touch -ad @4000000000 mnt/$mode-new
            ls mnt/$mode-* >/dev/null
            # This writes the times before the next mode applies.
            sync mnt/$mode-*
        done
        umount mnt
        mount -t ext4 -o ro $DEVICE mnt
        stat -c %X mnt/*-{old,new} | sed -E 's/^(1000|4000000000)$/kept/; s/^[0-9]+$/updated/'
        umount mnt
    """
    assert on_both_types(lab, sandbox, stage, "defaults", script).count("updated") == 3


def test_the_pass_number_has_the_volume_checked(lab, sandbox, stage):
    script = """
        debugfs -w -R 'ssv state 0' $DEVICE 2>/dev/null
        fsck -A -T -p | grep -c 'check forced' || true
    """
    assert on_both_types(lab, sandbox, stage, "defaults", script) == ["1"]
