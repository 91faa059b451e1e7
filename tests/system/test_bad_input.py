"""What aiosfs cannot mount, it refuses in one line and leaves untouched."""

import os
import re
import shutil

import pytest

from harness.calls import noise
from harness.host import AIOSFS, MIB, NOBODY, run
from harness.image import Image

BUSY = "already mounted|in use"


def assert_refused(lab, image, pattern, *arguments, source=None, **how):
    before = image.digest()
    message = lab.refusal(source or image, *arguments, **how)
    assert re.search(pattern, message), message
    assert image.digest() == before


@pytest.mark.parametrize("content", [bytes(MIB), noise(MIB)], ids=["zeros", "noise"])
def test_not_ext4(lab, content):
    image = Image(lab.new_path("image"))
    image.path.write_bytes(content)
    assert_refused(lab, image, "not an ext4")


@pytest.mark.parametrize("size", [0, 1500])
def test_too_small_to_hold_a_superblock(lab, size):
    image = lab.image()
    os.truncate(image, size)
    assert_refused(lab, image, "not an ext4|shorter than")


@pytest.mark.parametrize("size", [MIB, 64 * MIB - 4096])
def test_shorter_than_its_superblock_says(lab, size):
    image = lab.image(64 * MIB)
    os.truncate(image, size)
    assert_refused(lab, image, "shorter than")


def test_a_feature_from_the_future(lab):
    image = lab.image()
    image.debugfs("feature FEATURE_I30", write=True)
    assert_refused(lab, image, "(?i)feature")


def test_a_damaged_superblock(lab):
    image = lab.image()
    volume_name = 1024 + 0x78
    image.flip(volume_name)
    assert_refused(lab, image, "damaged|checksum")


@pytest.mark.parametrize(
    "change", ["blocks_per_group 0", "inodes_per_group 0", "inode_size 100", "log_block_size 30"]
)
def test_an_impossible_superblock_with_a_good_checksum(lab, change):
    image = lab.image()
    image.debugfs(f"ssv {change}", write=True)
    assert_refused(lab, image, "damaged|not an ext4|block size")


@pytest.mark.parametrize(("first", "second"), [("rw", "rw"), ("rw", "ro"), ("ro", "rw")])
@pytest.mark.parametrize("kind", ["image", "device"])
def test_already_mounted_by_aiosfs(lab, kind, first, second):
    image = lab.image()
    source = lab.loop(image) if kind == "device" else image
    mount = lab.mount(source, first)
    assert re.search(BUSY, lab.refusal(source, "-o", second))
    lab.verify(mount, image)


@pytest.mark.parametrize("kind", ["image", "device"])
def test_already_mounted_by_the_kernel(lab, kind):
    image = lab.image()
    device = lab.loop(image)
    with lab.kernel(device, "ro"):
        assert_refused(lab, image, BUSY, source=device if kind == "device" else image)


def test_the_kernel_cannot_mount_a_device_that_aiosfs_holds(lab):
    image = lab.image()
    device = lab.loop(image)
    mount = lab.mount(device)
    result = run("mount", "-t", "ext4", device, lab.new_folder(), check=False)
    assert re.search("busy|already mounted", result.stderr)
    lab.verify(mount, image)


@pytest.mark.parametrize(("mode", "access"), [(0o600, "ro"), (0o644, "rw")])
def test_no_permission(lab, mode, access):
    image = lab.image()
    image.path.chmod(mode)
    # The build folder may be closed to other users.
    program = shutil.copy(AIOSFS, lab.folder)
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
    assert_refused(lab, image, "Permission denied", "-o", access, program=program, **user)


def test_blocks_smaller_than_the_sector(lab):
    image = lab.image(block=1024)
    assert_refused(lab, image, "smaller than", source=lab.loop(image, "--sector-size", 4096))


def test_a_missing_source(lab):
    assert "No such file" in lab.refusal(lab.folder / "absent")


def test_a_name_cannot_forge_a_log_line_or_drive_a_terminal(lab):
    assert "one?two?[2J?" in lab.refusal(lab.folder / "one\ntwo\x1b[2J\x7f")
    assert "é??2J" in lab.refusal(lab.folder / "é\x9b2J")


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_a_source_that_is_no_volume(lab, make):
    make(lab.folder / "odd")
    assert "odd" in lab.refusal(lab.folder / "odd")


def test_a_missing_mount_point(lab):
    image = lab.image()
    before = image.digest()
    result = run(AIOSFS, image, lab.folder / "absent", check=False)
    assert result.returncode in (1, 32)
    assert len(result.stderr.splitlines()) == 1
    assert "absent" in result.stderr
    assert image.digest() == before


@pytest.mark.parametrize("arguments", [["-o", "bogus"], ["-o", "ro,bogus=1"], ["--bogus"]])
def test_an_unknown_option(lab, arguments):
    assert_refused(lab, lab.image(), "unknown option.*bogus", *arguments, status=1)


@pytest.mark.parametrize(
    "option",
    [
        "cache_size=1M",
        "cache_size=lots",
        "cache_size=99999999999999999999G",
        "commit=-1",
        "commit=5x",
        "sb=0",
        "workers=0",
        "workers=",
        "transport=pigeon",
        "backend=tape",
        "preload=maybe",
        "commit_mode=never",
        "data=sometimes",
        "poll=always",
    ],
)
def test_a_bad_value(lab, option):
    assert_refused(lab, lab.image(), option.partition("=")[0], "-o", option, status=1)


def test_passthrough_needs_an_nvme_device(lab):
    assert_refused(lab, lab.image(), "(?i)nvme", "-o", "backend=nvme")


@pytest.mark.parametrize("arguments", [[], ["source"], ["source", "mnt", "extra"]])
def test_the_wrong_number_of_arguments(lab, arguments):
    result = run(AIOSFS, *arguments, check=False, cwd=lab.folder)
    assert result.returncode == 1
    assert result.stderr != ""
