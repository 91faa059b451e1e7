"""pjdfstest and fsx, which tools/check builds, find nothing wrong."""

import os
import re
import shutil
import subprocess

import pytest

from harness.host import KIB, MIB, OUTSIDE_PROGRAMS, run

ENVIRONMENT = {"NO_COLOR": "1", "RUST_BACKTRACE": "0"}

# The nap must outlast a tick of the kernel's coarse clock. Every Debian has these two users.
PJDFSTEST_SETTINGS = """
[features]
posix_fallocate = {{}}
rename_ctime = {{}}
utime_now = {{}}
utimensat = {{}}

[settings]
naptime = 0.02
allow_remount = {remount}

[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
"""
PJDFSTEST_CASES = 398
READ_ONLY_CASES = 13
# glibc knows LINK_MAX only for filesystems whose magic number it recognises, and FUSE has one
# number for all.
NEEDS_LINK_MAX = "link::link_count_max"

FSX_SETTINGS = """
flen = {length}

[opsize]
max = {largest}

[weights]
read = 10
write = 10
mapread = 10
mapwrite = 5
truncate = {truncate}
punch_hole = 3
posix_fallocate = 3
copy_file_range = 2
sendfile = 2
posix_fadvise = 2
close_open = 2
invalidate = 1
fsync = 0.5
fdatasync = 0.5
"""
FSX_OPERATIONS = 5000

BLOCK_SIZES = pytest.mark.parametrize("block_size", [1024, 4096], ids=["1k", "4k"])


def program(name):
    if not (OUTSIDE_PROGRAMS / name).exists():
        pytest.skip(f"{OUTSIDE_PROGRAMS / name} is missing; tools/check builds it")
    return OUTSIDE_PROGRAMS / name


def fresh_mount(lab, block_size, options="kernel"):
    mount = lab.writable_mount_on(
        "image", lab.image(48 * MIB, block=block_size, garbage=True), options
    )
    assert os.statvfs(mount.root).f_frsize == block_size
    return mount


def pjdfstest(lab, root, *, read_only_cases):
    """Return the names of the cases that passed, and of those that it skipped."""
    folder = lab.new_folder("pjdfstest")
    settings = folder / "settings.toml"
    settings.write_text(PJDFSTEST_SETTINGS.format(remount=str(read_only_cases).lower()))
    # Without -i, mount(8) hands a remount to mount.fuse3, which would start a second daemon.
    (folder / "mount").write_text(f'#!/bin/sh\nexec {shutil.which("mount")} -i "$@"\n')
    (folder / "mount").chmod(0o755)
    result = run(
        program("pjdfstest"),
        *("--configuration-file", settings, "--path", root, "--secondary-fs", folder),
        *(["erofs"] if read_only_cases else []),
        env=os.environ | ENVIRONMENT | {"PATH": f"{folder}:{os.environ['PATH']}"},
        check=False,
    )
    complaints = re.sub(r"(?m)^\S+ +ok\n", "", result.stdout) + result.stderr
    assert result.returncode == 0, complaints
    return [
        set(re.findall(rf"(?m)^(\S+) +{verdict}$", result.stdout)) for verdict in ("ok", "skipped")
    ]


@BLOCK_SIZES
def test_pjdfstest(lab, block_size):
    mount = fresh_mount(lab, block_size)
    # Other cases leave deleted files open, which bars a remount, so these get a run to themselves.
    read_only, _ = pjdfstest(lab, mount.root, read_only_cases=True)
    assert len(read_only) == READ_ONLY_CASES
    passed, skipped = pjdfstest(lab, mount.root, read_only_cases=False)
    assert skipped == read_only | {NEEDS_LINK_MAX}
    assert len(passed) + len(skipped) == PJDFSTEST_CASES
    assert mount.counters()["fuse_requests"] > 10 * PJDFSTEST_CASES
    lab.verify(mount)


def test_a_refused_truncating_open_leaves_a_running_program_whole(lab):
    """pjdfstest's open::etxtbsy notices only when the truncated program dies in time."""
    path = fresh_mount(lab, 4096).root / "sleep"
    shutil.copy("/bin/sleep", path)
    with subprocess.Popen([path, "60"]) as sleeper:
        try:
            with pytest.raises(OSError, match="Text file busy"):
                os.open(path, os.O_RDONLY | os.O_TRUNC)
        finally:
            sleeper.kill()
    assert path.stat().st_size == os.stat("/bin/sleep").st_size


@BLOCK_SIZES
@pytest.mark.parametrize(
    ("options", "length", "largest", "truncate"),
    [
        ("kernel", 256 * KIB, 64 * KIB, 3),
        # Small writes into a large file that is seldom cut short leave hundreds of extents.
        ("kernel,cache_size=8M", 12 * MIB, 16 * KIB, 0.05),
        ("kernel,writeback_cache", MIB, 64 * KIB, 3),
        ("kernel,ro", MIB, 64 * KIB, 3),
    ],
    ids=["dense", "sparse", "writeback_cache", "remounted"],
)
def test_fsx(lab, block_size, options, length, largest, truncate):
    mount = fresh_mount(lab, block_size, options)
    folder = lab.new_folder("fsx")
    settings = folder / "settings.toml"
    settings.write_text(FSX_SETTINGS.format(length=length, largest=largest, truncate=truncate))
    result = run(
        program("fsx"),
        *("-f", settings, "-N", FSX_OPERATIONS, "-S", block_size, "-P", folder),
        mount.root / "file",
        env=os.environ | ENVIRONMENT,
    )
    assert "All operations completed A-OK!" in result.stdout
    assert mount.counters()["fuse_requests"] > FSX_OPERATIONS
    lab.verify(mount)
