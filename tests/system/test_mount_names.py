"""aiosctl knows our mounts whatever they are called, and leaves other FUSE mounts alone."""

import pytest

from harness.sandbox import AS_NOBODY

NAMES = {
    "subtype=ext4": "fuse.ext4",
    "fsname=data": "fuse.aiosfs",
    "subtype=ext4,fsname=data": "fuse.ext4",
    "subtype=ext4,max_read=65536": "fuse.ext4.aiosfs",
    "subtype=aiosfs,max_read=65536": "fuse.aiosfs",
}


@pytest.mark.parametrize("wrapper", ["", AS_NOBODY], ids=["root", "user"])
@pytest.mark.parametrize(("options", "kind"), NAMES.items())
def test_every_command_reaches_the_mount(lab, sandbox, wrapper, options, kind):
    image = sandbox.take(lab.image())
    script = f"""
        aiosfs -o fakeroot,{options} image mnt
        findmnt -no FSTYPE mnt
        echo data >mnt/file
        aiosctl stats mnt --json | grep -q '"pid"'
        aiosctl sync mnt
        aiosctl umount mnt
        denied findmnt mnt
    """
    assert sandbox.run(script, wrapper=wrapper).stdout == f"{kind}\n"
    image.assert_clean()


def test_a_block_device(lab, sandbox):
    script = f"""
        aiosfs -o subtype=ext4 {lab.loop(lab.image())} mnt
        findmnt -no FSTYPE mnt
        aiosctl umount mnt
    """
    assert sandbox.run(script, wrapper="").stdout == "fuseblk.ext4\n"


def test_a_dead_mount_is_cleared_away(lab, sandbox):
    sandbox.take(lab.image())
    result = sandbox.run("""
        aiosfs -f -o subtype=ext4 image mnt &
        mounted mnt
        aiosctl sync mnt
        kill -KILL $!
        wait
        aiosctl umount mnt 2>&1 || true
        denied findmnt mnt
    """)
    assert "its daemon had died" in result.stdout


def test_another_filesystem_is_asked_nothing(lab, sandbox):
    """It covers one of ours, under the same names. Its daemon is stopped, so a request hangs."""
    sandbox.take(lab.image())
    other = sandbox.take(lab.image(), "other")
    script = f"""
        aiosfs -o subtype=ext4,fsname=data image mnt
        /usr/bin/fuse2fs -f -o nonempty,subtype=ext4,fsname=data {other.path} mnt >/dev/null &
        until [[ $(findmnt -n mnt | wc -l) == 2 ]]; do sleep 0.02; done
        ls mnt >/dev/null
        kill -STOP $!
        for command in stats sync umount; do
            timeout -s KILL 30 aiosctl $command mnt 2>&1 || true
        done
        kill -CONT $!
        umount mnt
        wait
        aiosctl umount mnt
    """
    assert sandbox.run(script, wrapper="").stdout.count("is not an aiosfs mount") == 3
