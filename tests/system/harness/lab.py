"""A test's scratch folder, and every image, mount and loop device that the test makes in it."""

import itertools
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from harness import tree
from harness.daemon import Mount
from harness.host import AIOSFS, MIB, mounts, run
from harness.image import Image


class Lab:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="aiosfs-test-")).resolve()
        # Some tests act as another user.
        self.folder.chmod(0o755)
        self.reports = self.folder / "sanitizer"
        self.reports.mkdir()
        self.reports.chmod(0o1777)
        self.numbers = itertools.count(1)
        self.daemons = []
        self.loops = []
        self.wrapper = []

    def new_path(self, stem):
        return self.folder / f"{stem}{next(self.numbers)}"

    def new_folder(self, stem="mnt"):
        path = self.new_path(stem)
        path.mkdir()
        return path

    def image(self, size=64 * MIB, **how):
        return Image.make(self.new_path("image"), size, **how)

    def image_with_journal(self, size=64 * MIB, block=4096, **how):
        """Return a volume, and its external journal's image and loop device."""
        journal = Image(self.new_path("journal"))
        run("truncate", "-s", 8 * MIB, journal)
        run("mke2fs", "-qF", "-O", "journal_dev", "-b", block, journal)
        device = self.loop(journal)
        image = self.image(size, block=block, mke2fs=["-J", f"device={device}"], **how)
        return image, journal, device

    def unwritable_image(self):
        image = self.image()
        image.debugfs("feature shared_blocks", write=True)
        return image

    def loop(self, image, *losetup):
        self.loops.append(Path(run("losetup", "--find", "--show", *losetup, image).stdout.strip()))
        return self.loops[-1]

    def mount(self, source, options="", **how):
        """Mount over /dev/fuse, which most users get, unless the options choose otherwise."""
        if "transport=" not in options:
            options = f"transport=dev,{options}".rstrip(",")
        return self.mount_as_given(source, options, **how)

    def mount_on(self, medium, image, options=""):
        """A device delays allocation and commits, where an image does neither: test both."""
        mount = self.mount(self.loop(image) if medium == "device" else image, options)
        mount.image = image
        return mount

    def writable_mount_on(self, medium, image, options):
        """With ro among the options it is remounted, once the kernel has stopped sending OPEN."""
        if "ro" not in options.split(","):
            return self.mount_on(medium, image, options)
        with self.kernel(image) as root:
            (root / "opened").touch()
        mount = self.mount_on(medium, image, options)
        (mount.root / "opened").read_bytes()
        mount.make_writable()
        (mount.root / "opened").unlink()
        return mount

    def mount_as_given(self, source, options="", **how):
        mount = Mount(source, self.new_folder(), options, **{"wrapper": self.wrapper, **how})
        self.daemons.append(mount)
        mount.start()
        return mount

    def adopt(self, source, root):
        """Take charge of a background daemon that the test started itself."""
        mount = Mount(source, root, "", background=True)
        self.daemons.append(mount)
        assert mount.is_mounted()
        mount.watch(mount.stats()["pid"])
        return mount

    def refusal(self, source, *arguments, status=32, program=AIOSFS, wrapper=(), **how):
        """Return the one line with which aiosfs turns `source` down."""
        root = self.new_folder()
        result = run(*wrapper, program, source, root, *arguments, check=False, timeout=60, **how)
        assert root not in mounts(), "aiosfs mounted it"
        assert result.returncode == status, f"exit {result.returncode}: {result.stderr}"
        assert result.stdout == ""
        assert len(result.stderr.splitlines()) == 1, result.stderr
        assert result.stderr.startswith(f"{Path(program).name}: "), result.stderr
        return result.stderr

    @contextmanager
    def kernel(self, source, options="rw"):
        root = self.new_folder("kernel")
        # The kernel's background zeroing of inode tables would change the image under a test.
        run("mount", "-t", "ext4", "-o", f"{options},noinit_itable", source, root)
        yield root
        run("umount", root)

    def kernel_snapshot(self, image):
        with self.kernel(image, "ro") as root:
            return tree.snapshot(root)

    def assert_reads_like_kernel(self, image, options="ro"):
        expected = self.kernel_snapshot(image)
        mount = self.mount(image, options)
        tree.assert_same(expected, tree.snapshot(mount.root), "aiosfs against the kernel")
        mount.unmount()
        return expected

    def verify(self, mount, image=None):
        """Unmount. e2fsck must be content, and the kernel and a new mount must show the same."""
        image = image or mount.image
        live = tree.snapshot(mount.root)
        mount.unmount()
        image.assert_clean()
        stored = self.assert_reads_like_kernel(image)
        tree.assert_same(live, stored, "the kernel against what aiosfs had shown")

    def close(self, *, keep):
        """Undo everything, and return what the sanitizers reported."""
        for mount in self.daemons:
            mount.discard()
            if mount.log():
                print(f"--- log of aiosfs on {mount.root.name}\n{mount.log()}")
        for root in sorted(mounts(), reverse=True):
            if root.is_relative_to(self.folder):
                run("umount", "--lazy", "--no-canonicalize", root)
        for device in self.loops:
            run("losetup", "--detach", device)
        reports = "".join(path.read_text(errors="replace") for path in self.reports.iterdir())
        if keep:
            print(f"--- kept {self.folder}")
        else:
            shutil.rmtree(self.folder)
        return reports
