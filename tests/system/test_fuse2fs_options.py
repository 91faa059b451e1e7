"""The options, variables and exit codes that aiosfs has from fuse2fs."""

import errno
import os
import re
from pathlib import Path

import pytest

from harness.calls import as_user, assert_holds, fails_with, fsync_path, noise, permissions
from harness.host import AIOSFS, MIB, NOBODY, mounts, run


@pytest.fixture
def fuse2fs(lab):
    (lab.folder / "fuse2fs").symlink_to(AIOSFS)
    return lab.folder / "fuse2fs"


def test_exit_codes(lab, fuse2fs):
    for flag in ("-h", "--help", "--helpfull"):
        result = run(fuse2fs, flag, check=False)
        assert (result.returncode, "fakeroot" in result.stdout) == (1, True)
    assert run(AIOSFS, "--help").returncode == run(fuse2fs, "-V").returncode == 0
    assert run(fuse2fs, check=False).returncode == 1
    lab.refusal(lab.folder / "absent", program=fuse2fs, status=32)
    unwritable = os.environ | {"FUSE2FS_LOGFILE": str(lab.folder / "absent/log")}
    assert "log file" in lab.refusal(lab.image(), program=fuse2fs, status=2, env=unwritable)


def test_words_that_change_nothing_are_accepted(lab):
    words = """bsddf user_xattr noblock_validity nodelalloc kernel_cache use_ino attr_timeout=0
        data=writeback barrier=1 nofail noauto x-systemd.automount comment=x errors=continue"""
    mount = lab.mount(lab.image(), ",".join(words.split()))
    (mount.root / "file").touch()
    lab.verify(mount)
    assert mount.log() == ""


@pytest.mark.parametrize(
    "option",
    ["offset=-1", "offset=", "partition=0", "uid=me", "umask=9", "oom_score_adj=1001", "lockfile="],
)
def test_a_bad_value(lab, option):
    assert option in lab.refusal(lab.image(), "-o", option, status=1)


def test_the_log_file(lab, monkeypatch):
    monkeypatch.setenv("FUSE2FS_LOGFILE", str(lab.folder / "messages"))
    mount = lab.mount(lab.unwritable_image(), background=True)
    mount.unmount()
    assert mount.log() == ""
    assert "shared_blocks" in (lab.folder / "messages").read_text()


def test_tracing(lab):
    mount = lab.mount(lab.image(), "fuse2fs_debug")
    mount.unmount()
    assert "INIT" in mount.log()


def test_the_lock_file_lasts_as_long_as_the_daemon(lab):
    lock = lab.folder / "lock"
    mount = lab.mount(lab.image(), f"lockfile={lock},oom_score_adj=321")
    assert Path(f"/proc/{mount.pid}/oom_score_adj").read_text() == "321\n"
    assert "lock file" in lab.refusal(lab.image(), "-o", f"lockfile={lock}")
    assert lock.exists()
    mount.unmount()
    assert not lock.exists()
    lab.refusal(lab.folder / "absent", "-o", f"lockfile={lock}")
    assert not lock.exists()


@pytest.mark.parametrize("option", ["norecovery", "noload"])
def test_norecovery(lab, option):
    mount = lab.mount(lab.image(), f"{option},commit=600")
    (mount.root / "only-in-the-log").touch()
    fsync_path(mount.root)
    mount.crash()
    before = mount.source.digest()
    assert "norecovery" in lab.refusal(mount.source, "-o", f"rw,{option}")
    mount = lab.mount(mount.source, option)
    assert os.listdir(mount.root) == ["lost+found"]
    assert "ro" in mounts()[mount.root]["options"]
    mount.unmount()
    assert mount.source.digest() == before


@pytest.mark.parametrize("option", ["minixdf", "bsddf"])
def test_the_size_is_the_kernels(lab, option):
    image = lab.image()
    with lab.kernel(image, option) as root:
        expected = os.statvfs(root).f_blocks
    assert os.statvfs(lab.mount(image, option).root).f_blocks == expected


def test_noacl(lab):
    image = lab.image()
    with lab.kernel(image) as root:
        (root / "file").touch(0o600)
        run("setfacl", "-m", f"u:{NOBODY}:r", root / "file")
    mount = lab.mount(image, "kernel,noacl")
    with as_user(NOBODY), fails_with(errno.EACCES):
        (mount.root / "file").read_bytes()
    assert "not supported" in run("setfacl", "-m", "u:1:r", mount.root / "file", check=False).stderr
    assert os.listxattr(mount.root / "file") == []


def test_owner_and_mode_are_only_shown(lab):
    mount = lab.mount(lab.image(), "uid=12,gid=34,umask=027")
    (mount.root / "file").touch(0o600)
    for path in (mount.root, mount.root / "file", mount.root / "lost+found"):
        assert (path.stat().st_uid, path.stat().st_gid, permissions(path)) == (12, 34, 0o750)
        # Asking for the birth time takes another request.
        assert re.fullmatch(
            r"12:34 \d+\n", run("stat", "--cached=never", "-c%u:%g %W", path).stdout
        )
    mount.unmount()
    assert [mount.source.inode_field("file", key) for key in ("User", "Mode")] == ["0", "0600"]


@pytest.mark.parametrize("shares", [False, True])
def test_the_reserved_blocks_can_be_shared(lab, monkeypatch, shares):
    if shares:
        monkeypatch.setenv("FUSE2FS_ALLOC_ALL_BLOCKS", "1")
    mount = lab.mount(lab.image(32 * MIB, mke2fs=["-m50"]), "kernel")
    mount.root.chmod(0o777)
    with as_user(NOBODY), fails_with(errno.ENOSPC):
        (mount.root / "file").write_bytes(bytes(32 * MIB))
    assert ((mount.root / "file").stat().st_size > 16 * MIB) == shares


def test_directio(lab):
    image = lab.image()
    mount = lab.mount(image, "directio")
    (mount.root / "file").write_bytes(noise(MIB + 1))
    descriptors = [
        fd for fd in Path(f"/proc/{mount.pid}/fd").iterdir() if fd.resolve() == image.path
    ]
    reports = [(fd.parents[1] / "fdinfo" / fd.name).read_text() for fd in descriptors]
    assert any(int(re.search(r"flags:\s+(\d+)", each)[1], 8) & os.O_DIRECT for each in reports)
    mount.remount()
    assert_holds(mount.root / "file", noise(MIB + 1))
    lab.verify(mount)
