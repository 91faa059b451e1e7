"""Each mount option has its effect, and the volume stays right under it."""

import errno
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from harness import host, samples
from harness.calls import PUNCH_HOLE, as_user, assert_holds, fails_with, fallocate, noise, opened
from harness.host import MIB, NOBODY, mounts, run, wait_until
from harness.image import Image

DAY_NS = 86_400 * 10**9


@pytest.mark.parametrize(
    ("option", "key", "value"),
    [
        ("rw,defaults,acl,user_xattr", "read_only", False),
        ("workers=1", "workers", 1),
        ("workers=5", "workers", 5),
        ("backend=auto", "backend", "uring"),
        ("backend=sync", "backend", "sync"),
        ("fixedbufs=on", "fixed_buffers", True),
        ("fixedbufs=off", "fixed_buffers", False),
        ("poll=hybrid", "poll", "hybrid"),
        ("poll=off", "poll", "off"),
        ("poll=sqpoll", "poll", "sqpoll"),
        ("commit_mode=overlap", "commit_mode", "overlap"),
        ("commit_mode=serial", "commit_mode", "serial"),
        ("data=ordered", "data", "ordered"),
        ("data=journal", "data", "journal"),
    ],
)
def test_a_setting_is_reported_and_works(lab, transport, option, key, value):
    # On a device, the automatic back end does not depend on where the scratch folder lies.
    image = lab.image()
    mount = lab.mount(lab.loop(image), f"transport={transport},{option}")
    assert mount.stats()[key] == value
    samples.populate(mount.root)
    lab.verify(mount, image)


@pytest.mark.parametrize("options", ["", "transport=auto"])
def test_the_automatic_transport_is_the_ring_when_offered(lab, options):
    expected = "dev" if host.why_no_uring_transport() else "uring"
    mount = lab.mount_as_given(lab.image(), options)
    assert mount.stats()["transport"] == expected
    mount.unmount()


@pytest.mark.parametrize(
    ("is_device", "options", "cause"),
    [
        (False, "poll=iopoll", "image"),
        (True, "poll=iopoll", "no poll queues"),
        (True, "poll=sqpoll,backend=sync", "backend=sync"),
    ],
)
def test_a_poll_mode_that_the_source_cannot_do_is_refused(lab, is_device, options, cause):
    image = lab.image()
    message = lab.refusal(lab.loop(image) if is_device else image, "-o", options)
    assert options.split(",")[0] in message
    assert cause in message


def test_an_image_on_tmpfs_gets_the_sync_back_end(lab):
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="aiosfs-test-") as folder:
        mount = lab.mount(Image.make(Path(folder, "image"), 32 * MIB))
        assert mount.stats()["backend"] == "sync"
        samples.populate(mount.root)
        lab.verify(mount)


def test_a_low_memlock_limit_only_costs_the_registered_buffers(lab, transport):
    limited = ["prlimit", f"--memlock={4 * MIB}", "setpriv", "--bounding-set=-ipc_lock"]
    mount = lab.mount(lab.image(), f"transport={transport},backend=uring", wrapper=limited)
    assert mount.stats()["fixed_buffers"] is False
    samples.populate(mount.root)
    lab.verify(mount)


@pytest.mark.parametrize(("size", "evicts"), [("8M", True), ("8192K", True), ("1G", False)])
def test_cache_size(lab, size, evicts):
    mount = lab.mount(lab.image(), f"cache_size={size}")
    data = noise(32 * MIB)
    (mount.root / "file").write_bytes(data)
    assert (mount.counters()["cache_evictions"] > 0) == evicts
    mount.remount()
    assert_holds(mount.root / "file", data)
    lab.verify(mount)


@pytest.mark.parametrize("options", ["", "writeback_cache"])
def test_only_writeback_cache_gathers_small_writes(lab, options):
    mount = lab.mount(lab.image(), options)
    data = noise(100_000)
    with opened(mount.root / "file") as fd:
        for offset in range(0, len(data), 100):
            os.write(fd, data[offset : offset + 100])
    assert (mount.counters()["fuse_requests"] < 500) == bool(options)
    mount.remount()
    assert_holds(mount.root / "file", data)
    lab.verify(mount)


@pytest.mark.parametrize(
    "change",
    [
        lambda fd, path: fallocate(fd, PUNCH_HOLE, 0, 10),
        lambda fd, path: os.truncate(path, 100),
        lambda fd, path: os.ftruncate(fd, 50),
        lambda fd, path: os.chmod(path, 0o600),
        lambda fd, path: os.chown(path, 0, 0),
        lambda fd, path: os.setxattr(path, "user.key", b"value"),
        lambda fd, path: os.utime(path),
    ],
    ids=["punch", "truncate", "ftruncate", "chmod", "chown", "setxattr", "touch"],
)
def test_writeback_cache_stores_the_times_that_the_kernel_showed(lab, change):
    mount = lab.mount(lab.image(), "writeback_cache")
    for number in range(5):
        with opened(mount.root / str(number)) as fd:
            os.write(fd, bytes(100))
            if number % 2:
                os.fsync(fd)  # or the write's times would be sent at the close, over any others
            # Within one tick of its clock, the kernel sends no new time.
            for _ in range(10):
                change(fd, mount.root / str(number))
    lab.verify(mount)


def test_programs_under_writeback_cache(lab, transport):
    mount = lab.mount(lab.image(128 * MIB), f"transport={transport},writeback_cache")
    run(host.WORKLOAD, mount.root, "/usr/include/linux/netfilter", 4)
    (mount.root / "log").write_bytes(b"first ")
    mount.remount()
    # The kernel must read the rest of the page through this write-only handle.
    with opened(mount.root / "log", os.O_WRONLY | os.O_APPEND) as fd:
        os.write(fd, b"second")
    mount.remount()
    assert_holds(mount.root / "log", b"first second")
    lab.verify(mount)


@pytest.mark.parametrize(
    ("option", "updated"),
    [
        ("", {"stale", "folder"}),
        ("relatime", {"stale", "folder"}),
        ("strictatime", {"stale", "recent", "folder"}),
        ("nodiratime", {"stale"}),
        ("noatime", set()),
    ],
)
def test_atime(lab, option, updated):
    image = lab.image()
    now = time.time_ns()
    # relatime leaves an atime alone only if it is later than both mtime and ctime.
    before = {"stale": now - 3 * DAY_NS, "folder": now - 3 * DAY_NS, "recent": now + DAY_NS}
    with lab.kernel(image) as root:
        (root / "stale").write_bytes(b"data")
        (root / "recent").write_bytes(b"data")
        (root / "folder").mkdir()
        for name, atime in before.items():
            os.utime(root / name, ns=(atime, now - 2 * DAY_NS))
    mount = lab.mount(image, option)
    (mount.root / "stale").read_bytes()
    (mount.root / "recent").read_bytes()
    os.listdir(mount.root / "folder")
    mount.unmount()
    with lab.kernel(image, "ro") as root:
        after = {name: (root / name).stat().st_atime_ns for name in before}
    assert {name for name in before if after[name] != before[name]} == updated


def test_by_default_the_mount_is_private_and_ignores_suid_and_devices(lab):
    mount = lab.mount(lab.image())
    assert {"nosuid", "nodev"} <= set(mounts()[mount.root]["options"])
    with as_user(NOBODY), fails_with(errno.EACCES):
        os.listdir(mount.root)
    mount.unmount()


@pytest.mark.parametrize("options", ["kernel", "allow_other,default_permissions,suid,dev"])
def test_kernel_opens_the_mount_to_others(lab, options):
    mount = lab.mount(lab.image(), options)
    shown = set(mounts()[mount.root]["options"])
    assert {"allow_other", "default_permissions"} <= shown
    assert not {"nosuid", "nodev"} & shown
    with as_user(NOBODY):
        assert os.listdir(mount.root) == ["lost+found"]
        with fails_with(errno.EACCES):
            (mount.root / "file").touch()
    mount.unmount()


def test_noexec_and_fsname(lab):
    mount = lab.mount(lab.image(), "noexec,fsname=label")
    assert mounts()[mount.root]["source"] == "label"
    program = shutil.copy("/bin/true", mount.root)
    with fails_with(errno.EACCES):
        run(program)
    mount.unmount()


def test_auto_unmount_clears_away_a_dead_mount(lab):
    mount = lab.mount(lab.image(), "auto_unmount")
    mount.kill()
    wait_until(lambda: mount.root not in mounts(), "the dead mount to go")
