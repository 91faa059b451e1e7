"""Remounts past our helper. Those with it are in test_install.py."""

import ctypes
import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import tree
from harness.calls import assert_holds, fails_with, fsync_path, noise, opened
from harness.host import AIOSCTL, MIB, mounts, run, wait_until
from harness.replay import replay_with_aiosfs
from harness.sandbox import AS_NOBODY

DATA = noise(MIB)
KINDS = pytest.mark.parametrize("kind", ["image", "device"])
MS_REMOUNT = 32


def remount(mount, access):
    run("mount", "-i", "-o", f"remount,{access}", mount.root)


def image_with_file(lab, **how):
    image = lab.image(**how)
    with lab.kernel(image) as root:
        (root / "file").write_bytes(DATA)
    return image


def assert_refused(mount, reason):
    remount(mount, "rw")
    with fails_with(errno.EROFS), opened(mount.root / "file", os.O_RDWR) as fd:
        os.write(fd, b"refused")
    with fails_with(errno.EROFS):
        (mount.root / "new").touch()
    wait_until(lambda: "ro" in mounts()[mount.root]["options"], "the mount to say ro again")
    answer = run(AIOSCTL, "writable", mount.root, check=False)
    assert answer.returncode == 1
    assert reason in answer.stderr
    (line,) = [line for line in mount.log().splitlines() if "stays read-only" in line]
    assert reason in line


@KINDS
def test_read_only_leaves_a_clean_volume_and_read_write_comes_back(lab, kind):
    image = lab.image()
    mount = lab.mount(lab.loop(image) if kind == "device" else image, "commit=600")
    (mount.root / "file").write_bytes(DATA)
    remount(mount, "ro")
    if kind == "device":
        # Before Linux 6.18 the remount does not wait for us.
        wait_until(lambda: not image.needs_recovery(), "the volume to be clean", 5)
    copy = image.copy("copy")
    before = mount.counters()["device_writes"]
    # A listing would update the folder's access time.
    assert "file" in os.listdir(mount.root)
    assert mount.counters()["device_writes"] == before
    copy.assert_clean()
    with lab.kernel(copy, "ro") as root:
        assert_holds(root / "file", DATA)
    remount(mount, "rw")
    (mount.root / "later").write_bytes(DATA)
    lab.verify(mount, image)


@KINDS
def test_a_read_only_mount_becomes_writable_and_goes_to_and_fro(lab, kind):
    image = image_with_file(lab)
    mount = lab.mount_on(kind, image, "ro")
    with opened(mount.root / "file", os.O_RDONLY) as held:
        assert os.pread(held, 100, 0) == DATA[:100]
        for turn in range(2):
            remount(mount, "rw")
            (mount.root / f"new{turn}").write_bytes(DATA)
            with (mount.root / "file").open("ab") as file:
                file.write(b"more")
            remount(mount, "ro")
            wait_until(lambda: not image.needs_recovery(), "the volume to be clean")
            with fails_with(errno.EROFS):
                (mount.root / "refused").touch()
        assert os.pread(held, 2 * MIB, 0) == DATA + b"moremore"
    assert mount.log() == ""
    lab.verify(mount)


FIRST_CHANGES = {
    "create": lambda root: (root / "new").touch(),
    "open": lambda root: os.close(os.open(root / "file", os.O_WRONLY)),
    "tmpfile": lambda root: os.close(os.open(root, os.O_TMPFILE | os.O_RDWR)),
    "mkdir": lambda root: (root / "new").mkdir(),
    "mknod": lambda root: os.mkfifo(root / "new"),
    "symlink": lambda root: (root / "new").symlink_to("file"),
    "link": lambda root: os.link(root / "file", root / "new"),
    "rename": lambda root: (root / "file").rename(root / "new"),
    "unlink": lambda root: (root / "file").unlink(),
    "rmdir": lambda root: (root / "lost+found").rmdir(),
    "chmod": lambda root: (root / "file").chmod(0o600),
    "setxattr": lambda root: os.setxattr(root / "file", "user.new", b"value"),
    "removexattr": lambda root: os.removexattr(root / "file", "user.old"),
    "chattr": lambda root: run("chattr", "+d", root / "file"),
    "fstrim": lambda root: run("fstrim", root),
}


@pytest.mark.parametrize("change", FIRST_CHANGES)
def test_the_first_change_does_not_depend_on_the_watch(lab, change):
    image = lab.image(16 * MIB)
    image.debugfs("write /dev/null file", "ea_set file user.old value", write=True)
    mount = lab.mount(image, "ro")
    # The watch sees only the daemon's own mount namespace, and this remount is made in a copy.
    run("mount", "-i", "-o", "remount,bind,rw", mount.root)
    run("unshare", "--mount", "mount", "-i", "-o", "remount,rw", mount.root)
    FIRST_CHANGES[change](mount.root)
    mount.unmount()


def test_many_changes_right_behind_the_system_call(lab):
    mount = lab.mount(lab.image(), "ro")
    with ThreadPoolExecutor(8) as pool:
        assert ctypes.CDLL(None).mount(None, bytes(mount.root), None, MS_REMOUNT, None) == 0
        list(pool.map(lambda number: (mount.root / f"{number}").write_bytes(DATA), range(8)))
    lab.verify(mount)


def test_the_image_is_then_claimed_leased_and_safe_from_a_kill(lab):
    image = lab.image()
    mount = lab.mount(image, "ro,commit=600")
    # The daemon must stay with its file, whatever has the name now.
    name = image.path
    image.path = name.rename(lab.new_path("moved"))
    name.write_bytes(b"another")
    remount(mount, "rw")
    wait_until(lambda: not mount.stats()["read_only"], "the watch to follow")
    assert "in use" in lab.refusal(image, "-o", "ro")
    (mount.root / "first").write_bytes(DATA)
    with fails_with(errno.EAGAIN):
        os.open(image, os.O_RDONLY | os.O_NONBLOCK)
    image.copy("copy").assert_clean()
    (mount.root / "second").write_bytes(DATA)
    mount.crash()
    with lab.kernel(image) as root:
        assert_holds(root / "second", DATA)
    image.assert_clean()
    assert name.read_bytes() == b"another"


def left_dirty(lab, features):
    """With an orphan. Under fast_commit, the last changes are only in fast commits."""
    image = image_with_file(lab, features=features)
    with lab.kernel(image, "commit=600") as root, opened(root / "orphan") as orphan:
        os.write(orphan, DATA)
        (root / "orphan").unlink()
        run("sync", "-f", root)
        for number in range(20):
            (root / f"late{number}").write_bytes(noise(9000, number))
            fsync_path(root / f"late{number}")
        dirty = image.copy("dirty")
    assert ("fast commits" in run(AIOSCTL, "probe", dirty).stdout) == (features == "fast_commit")
    return dirty


@KINDS
@pytest.mark.parametrize("features", ["^orphan_file", "orphan_file", "fast_commit"])
def test_a_journal_that_was_replayed_in_memory_is_replayed_for_good(lab, kind, features):
    image = left_dirty(lab, features)
    mount = lab.mount_on(kind, image, "ro,noatime")
    expected = tree.snapshot(mount.root)
    with opened(mount.root / "late19", os.O_RDONLY) as held:
        remount(mount, "rw")
        run(AIOSCTL, "writable", mount.root)
        run(AIOSCTL, "sync", mount.root)
        copy = image.copy("copy")
        copy.assert_clean()
        tree.assert_same(expected, lab.kernel_snapshot(copy), "the kernel after the remount")
        (mount.root / "late19").write_bytes(DATA)
        assert os.pread(held, 2 * MIB, 0) == DATA
    lab.verify(mount)


READER = """
import os, sys
fd = os.open(sys.argv[1], os.O_RDONLY | os.O_DIRECT)
first = os.pread(fd, 65536, 0)
print(flush=True)
while os.pread(fd, 65536, 0) == first:
    os.lseek(fd, 0, os.SEEK_DATA)
    os.fsync(fd)
"""


def test_readers_go_on_meanwhile(lab):
    mount = lab.mount(left_dirty(lab, "fast_commit"), "ro,strictatime")
    command = [sys.executable, "-c", READER, mount.root / "late3"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
        try:
            reader.stdout.readline()
            remount(mount, "rw")
            (mount.root / "new").write_bytes(DATA)
        finally:
            reader.terminate()
    assert reader.returncode == -signal.SIGTERM
    mount.unmount()
    mount.image.assert_clean()


@pytest.mark.parametrize(
    ("features", "options", "reason"),
    [
        ("read-only", "", "read-only"),
        ("read-only", "ro", "read-only"),
        (None, "ro,norecovery", "norecovery"),
        ("^has_journal", "ro,data=journal", "no journal"),
    ],
)
def test_what_rules_out_a_writable_mount_rules_out_the_remount(lab, features, options, reason):
    image = lab.image()
    image.debugfs("write /dev/null file", write=True)
    if features:
        run("tune2fs", "-O", features, image)
    before = image.digest()
    mount = lab.mount(image, options)
    assert_refused(mount, reason)
    mount.unmount()
    assert image.digest() == before


def test_a_write_protected_device_is_refused(lab):
    # A plain mount, since the kernel itself refuses this for fuseblk.
    mount = lab.mount(lab.loop(image_with_file(lab), "--read-only"), "fsname=plain")
    assert_refused(mount, "write-protected")
    mount.unmount()


def test_a_shared_image_is_refused_until_the_other_mount_has_gone(lab):
    image = image_with_file(lab)
    mount, other = lab.mount(image, "ro"), lab.mount(image, "ro")
    assert_refused(mount, "in use")
    other.unmount()
    assert "in use" in lab.refusal(image, "-o", "rw")
    remount(mount, "rw")
    (mount.root / "new").write_bytes(DATA)
    lab.verify(mount)


def test_an_image_that_the_kernel_has_mounted_since_is_refused(lab):
    image = image_with_file(lab)
    mount = lab.mount(image, "ro")
    with lab.kernel(image, "ro"):
        assert_refused(mount, "in use")
    mount.unmount()


@pytest.mark.parametrize("how", ["image", "device", "past the superblock"])
def test_a_volume_that_was_changed_meanwhile_is_refused(lab, how):
    image = image_with_file(lab)
    mount = lab.mount_on(how, image, "ro")
    if how == "past the superblock":
        assert (mount.root / "file").exists()
        image.flip(image.inode_offset("file") + 8)
    else:
        run("tune2fs", "-L", "changed", mount.source)
    before = image.digest()
    assert_refused(mount, "has changed")
    mount.unmount()
    assert image.digest() == before


@pytest.mark.parametrize("features", ["orphan_file", "fast_commit"])
def test_a_touch_of_the_image_is_no_change(lab, features):
    image = left_dirty(lab, features)
    mount = lab.mount(image, "ro")
    tree.snapshot(mount.root)
    os.utime(image, (1, 1))
    remount(mount, "rw")
    (mount.root / "new").write_bytes(DATA)
    lab.verify(mount)


def test_a_volume_that_was_found_damaged_is_refused(lab):
    image = image_with_file(lab)
    image.flip(image.inode_offset("lost+found") + 8)
    before = image.digest()
    mount = lab.mount(image, "ro")
    with fails_with(errno.EBADMSG):
        (mount.root / "lost+found").stat()
    assert_refused(mount, "e2fsck")
    run(AIOSCTL, "umount", mount.root)
    assert image.digest() == before


@pytest.mark.parametrize("is_dirty", [False, True])
def test_reading_goes_on_if_the_first_writes_fail(lab, is_dirty):
    image = left_dirty(lab, "orphan_file") if is_dirty else image_with_file(lab)
    mount = lab.mount(image, "ro")
    run("prlimit", "--pid", mount.pid, "--fsize=8192")
    assert_refused(mount, "e2fsck")
    shown = tree.snapshot(mount.root)
    mount.unmount()
    replay_with_aiosfs(lab, image)
    tree.assert_same(shown, lab.kernel_snapshot(image), "the kernel after a recovery")


def test_a_users_daemon_cannot_undo_the_remount_and_tries_again(lab, sandbox):
    image = sandbox.take(lab.image())
    script = f"""
        chmod 444 image
        {AS_NOBODY} aiosfs -o ro,fakeroot image mnt
        mount -i --no-canonicalize -o remount,rw $PWD/mnt
        {AS_NOBODY} touch mnt/new 2>&1 || true
        chmod 644 image
        {AS_NOBODY} aiosctl writable mnt
        {AS_NOBODY} touch mnt/new
        {AS_NOBODY} aiosctl umount mnt
    """
    assert "Read-only file system" in sandbox.run(script, wrapper="").stdout
    image.assert_clean()


def test_nothing_but_a_remount_of_the_volume_lifts_ro(lab):
    image = image_with_file(lab)
    before = image.digest()
    mount = lab.mount(image, "ro,allow_other")
    in_user_namespace = ("unshare", "--map-root-user", "--mount")
    for options in ("remount,rw", "remount,bind,rw"):
        command = (*in_user_namespace, "mount", "-i", "-o", options, mount.root)
        assert run(*command, check=False).returncode == 32
    run("mount", "-i", "-o", "remount,bind,rw", mount.root)
    # The kernel passes these on whatever the mount says.
    assert "Read-only" in run("fstrim", mount.root, check=False).stderr
    assert "mounted read-only" in run(AIOSCTL, "writable", mount.root, check=False).stderr
    mount.unmount()
    assert image.digest() == before


@pytest.mark.parametrize(
    ("mode", "source", "reason"),
    [(0o444, "image", "Permission denied"), (0o644, "/dev/fd/7", "read-only descriptor")],
)
def test_root_of_a_user_namespace_gains_no_access(lab, sandbox, mode, source, reason):
    image = sandbox.take(lab.image())
    if source == "image":
        os.chown(image, 0, 0)
    image.path.chmod(mode)
    before = image.digest()
    script = f"""
        aiosfs -o ro {source} mnt 7<image
        mount -i -o remount,rw mnt
        denied touch mnt/new
        aiosctl writable mnt 2>&1 || true
        aiosctl umount mnt
    """
    result = sandbox.run(script, wrapper=f"{AS_NOBODY} unshare --map-root-user --mount")
    assert reason in result.stdout
    assert image.digest() == before


def test_a_writable_mount_of_our_callers_does_not_lift_ro(lab, sandbox):
    image = sandbox.take(lab.image())
    before = image.digest()
    script = """
        exec 7<>/dev/fuse
        mount -i -t fuse -o rw,fd=7,rootmode=40000,user_id=0,group_id=0 given mnt
        aiosfs -f -o ro image /dev/fd/7 &
        exec 7>&-
        denied touch mnt/new
        mount -i -o remount,ro mnt
        mount -i -o remount,rw mnt
        touch mnt/new 2>&1 || true
        umount -i mnt
        wait $!
    """
    assert "Read-only file system" in sandbox.run(script, wrapper="").stdout
    assert image.digest() == before


def test_a_namespace_becomes_writable_over_passthrough(lab, guest):
    image = lab.image()
    (guest.folder / "payload").write_bytes(DATA)
    script = """
        mount_volume /dev/ng0n1 -o ro
        mount -i -o remount,rw $mnt
        cp payload $mnt/file
        unmount_volume
    """
    guest.run(image, script)
    assert guest.json("stats.json")["backend"] == "nvme"
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "file", DATA)
