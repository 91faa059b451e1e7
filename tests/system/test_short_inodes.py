"""Inodes whose i_extra_isize leaves no room for nanoseconds, or for times after 2038."""

import errno
import os
import re

import pytest

from harness import samples
from harness.calls import fails_with, noise
from harness.host import MIB, run

BILLION = 10**9
IN_2040 = 2_208_988_800 * BILLION + 500_000_000
LAST_32_BIT = (2**31 - 1) * BILLION


def shortened(lab, extra_bytes, xattrs=None, **how):
    """An image with the short inodes `file`, `folder` and `folder/inner`."""
    image = lab.image(8 * MIB, block=1024, **how)
    with lab.kernel(image) as root:
        (root / "file").write_bytes(b"x")
        (root / "folder").mkdir()
        (root / "folder/inner").touch()
    for name in ("file", "folder", "folder/inner"):
        image.shorten_inode(name, extra_bytes, xattrs if name == "file" else None)
    image.assert_clean()
    return image


def extra_bytes_of(image, name):
    return int(re.search(r"extra inode fields: (\d+)", image.debugfs(f"stat {name}"))[1])


def times(path):
    return run("stat", "-c", "%x, %y, %z, %w", path).stdout


def assert_times_last(lab, mount, path):
    shown = times(mount.root / path)
    mount.remount()
    assert times(mount.root / path) == shown
    lab.verify(mount)


@pytest.mark.parametrize("extra_bytes", [0, 4, 12, 20, 28])
@pytest.mark.parametrize("features", ["metadata_csum", "^metadata_csum"])
def test_a_late_time_is_kept(lab, extra_bytes, features):
    image = shortened(lab, extra_bytes, features=features)
    twin = image.copy("twin")
    with lab.kernel(twin) as root:
        os.utime(root / "file", ns=(IN_2040, IN_2040))
        birth = run("stat", "-c", "%w", root / "file").stdout
    mount = lab.mount(image, "noatime")
    os.utime(mount.root / "file", ns=(IN_2040, IN_2040))
    status = os.stat(mount.root / "file")
    assert (status.st_atime_ns, status.st_mtime_ns) == (IN_2040, IN_2040)
    assert run("stat", "-c", "%w", mount.root / "file").stdout == birth
    assert_times_last(lab, mount, "file")
    assert extra_bytes_of(image, "file") == extra_bytes_of(twin, "file") == 32


CHANGES = {
    "write": ("echo more >>file", "file"),
    "read": ("cat file", "file"),
    "truncate": ("truncate -s 9 file", "file"),
    "fallocate": ("fallocate -l 9000 file", "file"),
    "chmod": ("chmod 600 file", "file"),
    "chattr": ("chattr +d file", "file"),
    "setxattr": ("setfattr -n user.a -v b file", "file"),
    "link": ("ln file folder/link", "file folder"),
    "create": ("touch folder/new", "folder"),
    "unlink": ("rm folder/inner", "folder"),
    "rename": ("mv file folder/inner", "folder folder/inner"),
    "rename out": ("mv folder/inner out", "folder out"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_expands(lab, change):
    command, names = CHANGES[change]
    image = shortened(lab, 4)
    mount = lab.mount(image, "strictatime")
    run("sh", "-c", command, cwd=mount.root)
    shown = [times(mount.root / name) for name in names.split()]
    mount.unmount()
    assert {extra_bytes_of(image, name) for name in names.split()} == {32}
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert [times(root / name) for name in names.split()] == shown


def test_the_size_that_the_superblock_wants(lab):
    image = shortened(lab, 32)
    image.debugfs("ssv want_extra_isize 64", write=True)
    mount = lab.mount(image)
    os.utime(mount.root / "file")
    lab.verify(mount)
    assert extra_bytes_of(image, "file") == 64


@pytest.mark.parametrize(("value_bytes", "needs_block"), [(30, False), (68, False), (96, True)])
def test_xattrs_make_way(lab, value_bytes, needs_block):
    image = shortened(lab, 4, {"a": noise(value_bytes)})
    mount = lab.mount(image, "noatime")
    os.utime(mount.root / "file", ns=(IN_2040, IN_2040))
    assert os.stat(mount.root / "file").st_mtime_ns == IN_2040
    assert os.getxattr(mount.root / "file", "user.a") == noise(value_bytes)
    assert_times_last(lab, mount, "file")
    assert (image.inode_field("file", "File ACL") != "0") == needs_block


def test_a_time_is_clamped_while_the_disk_is_full(lab):
    image = shortened(lab, 4, {"a": noise(96)}, mke2fs=["-m", 0])
    mount = lab.mount(image, "noatime")
    samples.fill(mount.root / "filler")
    with fails_with(errno.ENOSPC):
        for number in range(1000):
            (mount.root / str(number)).mkdir()
    os.utime(mount.root / "file", ns=(IN_2040, 1_500_000_000))
    status = os.stat(mount.root / "file")
    assert (status.st_atime_ns, status.st_mtime_ns) == (LAST_32_BIT, BILLION)
    shown = times(mount.root / "file")
    mount.remount()
    assert times(mount.root / "file") == shown

    (mount.root / "filler").unlink()
    mount.remount()
    os.utime(mount.root / "file", ns=(IN_2040, IN_2040))
    assert os.stat(mount.root / "file").st_mtime_ns == IN_2040
    assert_times_last(lab, mount, "file")


@pytest.mark.parametrize(("least", "value_bytes", "expected"), [(32, 96, 4), (16, 84, 16)])
def test_a_full_xattr_block_leaves_the_least_size_or_none(lab, least, value_bytes, expected):
    image = shortened(lab, 4, {"a": noise(value_bytes)})
    value = lab.new_path("value")
    value.write_bytes(noise(960))
    image.debugfs(f"ssv min_extra_isize {least}", f"ea_set -f {value} file user.b", write=True)
    mount = lab.mount(image, "noatime")
    os.utime(mount.root / "file", ns=(IN_2040, IN_2040))
    assert os.stat(mount.root / "file").st_mtime_ns == (IN_2040 if expected > 4 else LAST_32_BIT)
    assert_times_last(lab, mount, "file")
    assert extra_bytes_of(image, "file") == expected


@pytest.mark.parametrize(("size", "mtime"), [(100, IN_2040), (156, LAST_32_BIT)])
def test_inline_data_stays_in_the_inode(lab, size, mtime):
    contents = noise(size)
    image = lab.image(8 * MIB, features="inline_data")
    with lab.kernel(image) as root:
        (root / "file").write_bytes(contents[:60])
    image.shorten_inode("file", 4, {"data": contents[60:]})
    image.debugfs(f"sif file size {size}", write=True)
    mount = lab.mount(image, "noatime")
    os.utime(mount.root / "file", ns=(IN_2040, IN_2040))
    assert os.stat(mount.root / "file").st_mtime_ns == mtime
    assert (mount.root / "file").read_bytes() == contents
    assert_times_last(lab, mount, "file")


def test_a_new_file_does_not_take_after_its_folder(lab):
    image = shortened(lab, 4)
    image.shorten_inode("folder", 4, {"a": noise(96)})
    value = lab.new_path("value")
    value.write_bytes(noise(960))
    image.debugfs(f"ea_set -f {value} folder user.b", write=True)
    mount = lab.mount(image, "noatime")
    samples.create_all(mount.root / "folder", "abc")
    assert any(os.stat(mount.root / "folder" / name).st_mtime_ns % BILLION for name in "abc")
    assert_times_last(lab, mount, "folder")


@pytest.mark.parametrize("options", ["noatime", "noatime,writeback_cache"])
def test_inodes_of_128_bytes_show_whole_seconds(lab, options):
    mount = lab.mount(lab.image(8 * MIB, mke2fs=["-I", 128]), options)
    (mount.root / "written").write_bytes(b"x")
    (mount.root / "set").touch()
    os.utime(mount.root / "set", ns=(IN_2040, 1_500_000_000))
    status = os.stat(mount.root / "set")
    assert (status.st_atime_ns, status.st_mtime_ns) == (LAST_32_BIT, BILLION)
    assert_times_last(lab, mount, "written")


def test_an_extra_size_of_zero_reads_as_in_linux(lab):
    image = shortened(lab, 32)
    image.debugfs("sif file extra_isize 0", write=True)
    with lab.kernel(image, "ro") as root:
        expected = times(root / "file")
    assert times(lab.mount(image, "ro").root / "file") == expected
