"""Volumes that other people made. They are no part of the project: AIOSFS_IMAGES names a folder."""

import errno
import lzma
import os
from pathlib import Path

import pytest

from harness import samples, tree
from harness.calls import fails_with
from harness.host import MIB, run
from harness.image import Image

FOLDER = Path(os.environ.get("AIOSFS_IMAGES", Path(__file__).parents[3] / "shared/images"))
ENTRIES = {"ext4view-disk_4k_block_journal": 774, "e2fs-f_jnl_64bit": 1348}

pytestmark = pytest.mark.needs_outside_files


def unpack(lab, packed):
    path = lab.new_path("image")
    with lzma.open(packed) as source, path.open("wb") as file:
        while chunk := source.read(MIB):
            file.write(chunk) if any(chunk) else file.seek(len(chunk), os.SEEK_CUR)
        file.truncate()
    return Image(path)


def change(root):
    """With few blocks and inodes, since some of the volumes are tiny."""
    files = sorted(path for path in root.iterdir() if path.is_file() and not path.is_symlink())
    for path in files[:2]:
        with path.open("r+b") as file:
            file.write(b"edited in place")
    for path in [*files[2:4], *(path for path in root.iterdir() if path.is_symlink())]:
        path.unlink()
    folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.is_symlink())
    samples.create_all(folders[-1], ["added"])
    (root / "draft").write_bytes(b"by rename" * 500)
    (root / "draft").rename(files[0] if files else root / "final")


@pytest.mark.parametrize("packed", sorted(FOLDER.glob("*.img.xz")), ids=lambda path: path.name)
def test_it_reads_as_under_the_kernel_and_survives_changes(lab, packed):
    """Scenarios 4, 5 and 21."""
    image = unpack(lab, packed)
    before = image.digest()
    expected = lab.kernel_snapshot(lab.loop(image.copy("for-the-kernel")))
    assert len(expected) - 1 == ENTRIES.get(packed.name.removesuffix(".img.xz"), len(expected) - 1)
    # The kernel's replay of a fast commit stamps the file with the present time.
    stamped = ("mtime", "ctime") if "fast_commit" in packed.name else ()
    mount = lab.mount(image, "ro")
    tree.assert_same(expected, tree.snapshot(mount.root), "read-only", stamped)
    mount.unmount()
    assert image.digest() == before

    mount = lab.mount(image)
    if mount.stats()["read_only"]:
        with fails_with(errno.EROFS):
            (mount.root / "new").touch()
        mount.unmount()
        assert image.digest() == before
        return
    change(mount.root)
    shown = tree.snapshot(mount.root)
    mount.unmount()
    run("e2fsck", "-fn", image)
    # On a read-only loop device, Linux 7.3 shows ext4view-disk1 with a link count that it lacks.
    tree.assert_same(shown, lab.kernel_snapshot(lab.loop(image)), "after changes")
