"""What every optional feature must pass, and the features that aiosfs only reads."""

import errno
import os
import sys

import pytest

from harness import samples, tree
from harness.calls import assert_holds, fails_with, opened
from harness.host import MIB, PROJECT, run
from test_differential import data_step, namespace_step, run_in_step

# mke2fs's options. The host's kernel may lack a feature, so it is the oracle on a plain volume.
FEATURES = {
    "casefold": "-O casefold",
    "encrypt": "-O encrypt",
    "verity": "-O verity",
    "bigalloc": "-O bigalloc -C 16384",
    "bigalloc, 1k": "-O bigalloc,inline_data -b 1024 -C 8192 -g 2048",
    "ea_inode": "-O ea_inode -b 1024",
    "quota": "-O quota,project",
    "mmp": "-O mmp",
    "external journal": None,
    "all": "-O quota,project,ea_inode,bigalloc,casefold,verity,encrypt,orphan_file -C 8192",
}


def image_with(lab, feature, size):
    if feature == "external journal":
        return lab.image_with_journal(size, garbage=True)[0]
    return lab.image(size, mke2fs=FEATURES[feature].split(), garbage=True)


@pytest.mark.parametrize("feature", FEATURES)
def test_random_work_has_the_kernels_outcome(lab, feature, medium):
    image = image_with(lab, feature, 96 * MIB)
    mount = lab.mount_on(medium, image, "kernel,cache_size=8M")
    with lab.kernel(lab.image()) as oracle:
        run_in_step(namespace_step, feature, mount.root, oracle)
        with opened(mount.root / "file") as ours, opened(oracle / "file") as theirs:
            run_in_step(data_step, feature + medium, ours, theirs)
        mount.remount()
        unrelated = ("inode", "mtime", "ctime", "size")
        tree.assert_same(tree.snapshot(oracle), tree.snapshot(mount.root), "at the end", unrelated)
    mount.unmount()
    image.assert_clean()


@pytest.mark.parametrize("feature", FEATURES)
def test_a_full_disk_keeps_what_it_accepted_and_gives_all_back(lab, feature, medium):
    image = image_with(lab, feature, 48 * MIB)
    before = image.header()["Free blocks"]
    mount = lab.mount_on(medium, image)
    (mount.root / "all").mkdir()
    samples.write_islands(mount.root / "all/islands", 4096, range(300))
    accepted = samples.fill(mount.root / "all/file")
    with fails_with(errno.ENOSPC):
        for number in range(1000):
            (mount.root / "all" / str(number)).mkdir()
    mount.unmount()
    image.assert_clean()
    mount.start()
    assert_holds(mount.root / "all/file", accepted)
    run("rm", "-r", mount.root / "all")
    mount.unmount()
    image.assert_clean()
    assert image.header()["Free blocks"] == before


def test_against_debians_kernel(lab, guest):
    tests = PROJECT / "tests/system/guest_features.py"
    command = f"{sys.executable} -B -m pytest -q --color=no {tests}"
    guest.run(lab.image(), f"AIOSFS_BUILD=$BUILD {command} | tee report")
    assert "skipped" not in guest.text("report")


@pytest.mark.parametrize("feature", ["shared_blocks", "read-only"])
def test_it_is_named_and_read_but_never_changed(lab, feature):
    """Scenario 21."""
    image = lab.image()
    with lab.kernel(image) as root:
        samples.populate(root / "samples")
    expected = lab.kernel_snapshot(image)
    image.debugfs(f"feature {feature}", write=True)
    before = image.digest()

    assert feature in lab.refusal(image, "-o", "rw")
    mount = lab.mount(image)
    tree.assert_same(expected, tree.snapshot(mount.root), "against the kernel")
    with fails_with(errno.EROFS):
        os.mknod(mount.root / "new")
    mount.unmount()
    (line,) = mount.log().splitlines()
    assert feature in line
    assert image.digest() == before
