"""A daemon that ends clears away its own mount, wherever that is, and nothing else."""

import os
import signal

import pytest

from harness.calls import assert_holds
from harness.host import MIB, broker_of, mounts, run, wait_until
from harness.mapper import BYTE, dirty_mapping

PAGES = BYTE * MIB


def mount_other(path):
    run("mount", "-t", "tmpfs", "other", path)
    (path / "precious").touch()


def detach(lab, mount):
    mount.detach()
    mount_other(mount.root)
    return mount.root


def cover(lab, mount):
    mount_other(mount.root)
    return mount.root


def nest(lab, mount):
    (mount.root / "inner").mkdir()
    mount_other(mount.root / "inner")
    return mount.root / "inner"


def move(lab, mount):
    run("mount", "--move", mount.root, lab.new_folder("moved"))
    mount_other(mount.root)
    return mount.root


def own_mounts(mount):
    """Covered ones too."""
    return run("findmnt", "-rno", "TARGET", "--source", mount.source, check=False).stdout.split()


@pytest.fixture(autouse=True)
def movable_mounts(lab):
    """A mount cannot be moved out of a shared one. This one also takes all others with it."""
    run("mount", "--bind", "--make-private", lab.folder, lab.folder)
    yield
    run("umount", "--lazy", "--no-canonicalize", lab.folder)


@pytest.mark.parametrize("kind", ["image", "device"])
@pytest.mark.parametrize("change", [detach, cover, nest, move])
def test_a_signal_saves_mapped_pages_and_spares_other_mounts(lab, change, kind):
    image = lab.image()
    mount = lab.mount(lab.loop(image) if kind == "device" else image)
    with dirty_mapping(mount.root / "file", len(PAGES)):
        other = change(lab, mount)
        os.kill(mount.pid, signal.SIGTERM)
        assert mount.wait() == 0
    assert mounts()[other]["type"] == "tmpfs"
    stays = change in (cover, nest)
    assert bool(own_mounts(mount)) == stays
    assert ("leaving its dead mount" in mount.log()) == stays
    image.assert_clean()
    with lab.kernel(image.copy("copy"), "ro") as root:
        assert_holds(root / "file", PAGES)


def test_pages_that_are_out_of_reach_are_waited_for(lab):
    # It may then not look into processes that have more capabilities.
    wrapper = ["setpriv", "--bounding-set=-sys_ptrace"]
    mount = lab.mount(lab.image(), wrapper=wrapper)
    with dirty_mapping(mount.root / "file", len(PAGES)):
        mount.detach()
        os.kill(mount.pid, signal.SIGTERM)
        wait_until(lambda: "stopping once they are closed" in mount.log(), "its message", 10)
        assert not mount.has_exited()
    assert mount.wait() == 0
    with lab.kernel(mount.source, "ro") as root:
        assert_holds(root / "file", PAGES)


def test_auto_unmount_follows_a_mount_that_was_moved(lab):
    mount = lab.mount(lab.image(), "auto_unmount")
    other = move(lab, mount)
    mount.kill()
    wait_until(lambda: not own_mounts(mount), "the dead mount to go", 10)
    assert (other / "precious").exists()


def test_auto_unmount_spares_another_dead_mount(lab):
    mount = lab.mount(lab.image(), "auto_unmount")
    unmounter = broker_of(mount.pid)
    other = lab.mount(lab.image())
    run("mount", "--move", other.root, mount.root)
    other.kill()
    mount.kill()
    os.waitpid(unmounter, 0)
    assert own_mounts(other) == [str(mount.root)]
