"""aiosctl umount exits with 0 only if nothing was lost, and does not wait for other mounts."""

import errno
import mmap
import os
import signal
import subprocess

import pytest

from harness.calls import assert_holds, fails_with, noise, opened
from harness.host import AIOSCTL, MIB, run, wait_until
from harness.image import Image
from harness.mapper import BYTE, dirty_mapping

DATA = noise(MIB)


def failed_unmount(mount):
    result = run(AIOSCTL, "umount", mount.root, check=False)
    assert result.returncode == 1
    assert not mount.is_mounted()
    assert mount.wait() == 32
    return result.stderr


def test_a_last_checkpoint_that_fails(lab):
    """The log has room on the host, but the blocks that it describes have none."""
    host = lab.new_folder("host")
    run("mount", "-t", "tmpfs", "-o", "size=20M", "none", host)
    lazily = ["-J", "size=4", "-E", "lazy_itable_init=1,lazy_journal_init=1"]
    image = Image.make(host / "image", 256 * MIB, mke2fs=lazily)
    log = image.extents("<8>")
    with opened(image) as fd:
        for extent in log:
            os.posix_fallocate(fd, extent.pblk * 4096, extent.length * 4096)
    mount = lab.mount(image)
    with fails_with(errno.ENOSPC):
        (host / "filler").write_bytes(bytes(20 * MIB))
    run("mkdir", *(mount.root / f"folder{number}" for number in range(20)), check=False)
    assert "not everything could be written" in failed_unmount(mount)


@pytest.mark.parametrize(
    ("fault", "message"), [("kill", "daemon died"), ("limit", "not everything could be written")]
)
def test_a_fault_after_the_sync(lab, monkeypatch, fault, message):
    mount = lab.mount(lab.image(), "backend=sync")
    # The leak check cannot run under a tracer.
    monkeypatch.setenv("ASAN_OPTIONS", os.environ["ASAN_OPTIONS"] + ":detect_leaks=0")
    trace = lab.new_path("trace")
    trace.touch()
    # Its last step before it unmounts.
    pause = ["--trace=inotify_add_watch", "--inject=inotify_add_watch:signal=STOP"]
    command = ["strace", "-D", "-o", trace, *pause, AIOSCTL, "umount", mount.root]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as control:
        try:
            wait_until(lambda: "stopped by" in trace.read_text(), "aiosctl to pause", 10)
            if fault == "kill":
                mount.kill()
            else:
                (mount.root / "late").write_bytes(DATA)
                run("prlimit", "--pid", mount.pid, "--fsize=1000")
        finally:
            control.send_signal(signal.SIGCONT)
        assert message in control.communicate(timeout=30)[1]
    assert control.returncode == 1
    assert not mount.is_mounted()


def test_mapped_pages_that_do_not_fit(lab):
    mount = lab.mount(lab.image(16 * MIB))
    with dirty_mapping(mount.root / "too-large", 20 * MIB):
        pass
    assert "not everything could be written" in failed_unmount(mount)
    assert "too-large" in mount.log()
    run("e2fsck", "-fn", mount.source)


def test_msync_and_fsync_report_pages_that_do_not_fit(lab):
    mount = lab.mount(lab.image(16 * MIB))
    with opened(mount.root / "file") as fd, opened(mount.root / "file") as other:
        os.ftruncate(fd, 20 * MIB)
        with mmap.mmap(fd, 0) as pages:
            pages.write(BYTE * len(pages))
            with fails_with(errno.ENOSPC, errno.EIO):
                pages.flush()
        with fails_with(errno.ENOSPC, errno.EIO):
            os.fsync(other)
    failed_unmount(mount)


def test_a_write_that_was_itself_refused_is_no_loss(lab):
    mount = lab.mount(lab.image(16 * MIB))
    with fails_with(errno.ENOSPC):
        (mount.root / "file").write_bytes(bytes(20 * MIB))
    mount.unmount()


@pytest.mark.parametrize("kind", ["image", "device"])
def test_another_mount_namespace_is_named(lab, kind):
    image = lab.image()
    mount = lab.mount(lab.loop(image) if kind == "device" else image, "commit=600")
    command = ["unshare", "--mount", "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        os.write(holder.stdin.fileno(), b"\n")
        holder.stdout.readline()
        (mount.root / "file").write_bytes(DATA)
        result = run(AIOSCTL, "umount", mount.root, timeout=10)
        assert f"process {holder.pid} (cat)" in result.stderr
        assert not mount.is_mounted()
        mount.kill()
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "file", DATA)


def test_a_bind_mount_is_named(lab):
    mount, bound = lab.mount(lab.image()), lab.new_folder("bound")
    run("mount", "--bind", mount.root, bound)
    assert f"still mounted at {bound}" in run(AIOSCTL, "umount", mount.root, timeout=10).stderr
    assert run(AIOSCTL, "umount", bound).stderr == ""
    assert mount.wait() == 0


def test_aiosctl_sync_takes_mapped_pages_too(lab):
    mount = lab.mount(lab.image(), "commit=600")
    with dirty_mapping(mount.root / "file", MIB):
        run(AIOSCTL, "sync", mount.root)
        mount.crash()
    mount.source.assert_clean()
    with lab.kernel(mount.source, "ro") as root:
        assert_holds(root / "file", BYTE * MIB)
