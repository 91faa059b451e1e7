"""Volumes with encrypted folders, for which aiosfs has no key."""

import errno
import fcntl
import os
import struct

import pytest

from harness import calls, samples, tree
from harness.calls import assert_holds, fails_with, noise, opened, outcome

ADD_ENCRYPTION_KEY, SET_ENCRYPTION_POLICY = 0xC0506617, 0x800C6613
KEY_REQUEST = struct.pack("<I36xI36x", 2, 64) + noise(64)


def add_key(root):
    """Return the key's identifier."""
    request = bytearray(KEY_REQUEST)
    with opened(root, os.O_RDONLY) as fd:
        fcntl.ioctl(fd, ADD_ENCRYPTION_KEY, request)
    return request[8:24]


def make_secret(root):
    (root / "secret").mkdir()
    with opened(root / "secret", os.O_RDONLY) as fd:
        fcntl.ioctl(fd, SET_ENCRYPTION_POLICY, bytes([2, 1, 4, 0, 0, 0, 0, 0]) + add_key(root))
    return root / "secret"


def locked_view(folder):
    return {
        entry.name: (
            entry.inode(),
            os.lstat(entry).st_mode,
            entry.is_symlink() and os.readlink(entry),
        )
        for entry in os.scandir(folder)
    }


@pytest.mark.parametrize(("features", "count"), [("", 3), ("", 200), (",^dir_index", 200)])
def test_encrypted_names_are_the_kernels_and_contents_need_a_key(lab, features, count):
    image = lab.image(features=f"encrypt{features}")
    with lab.kernel(image) as root:
        make_secret(root)
        samples.create_all(root / "secret", [*map(str, range(count)), "n" * 255])
        (root / "secret/link").symlink_to("target")
    with lab.kernel(image, "ro") as root:
        expected = locked_view(root / "secret")
    secret = lab.mount(image, "ro").root / "secret"
    # Before the listing, which would tell the kernel of them all.
    for name, (_, _, target) in expected.items():
        if not target:
            with fails_with(errno.ENOKEY):
                (secret / name).read_bytes()
    assert locked_view(secret) == expected
    assert not (secret / "0").exists()


def changes_without_a_key(root):
    secret = root / "secret"
    entries = sorted(secret.iterdir())
    files = [path for path in entries if path.is_file() and not path.is_symlink()]
    (folder,) = (path for path in entries if path.is_dir())
    (root / "plain").write_bytes(b"outside")
    (root / "moved").mkdir()
    steps = [
        lambda: (secret / "new").touch(),
        lambda: (secret / "new").mkdir(),
        lambda: os.mkfifo(secret / "new"),
        lambda: (secret / "new").symlink_to("target"),
        lambda: os.close(os.open(secret, os.O_TMPFILE | os.O_RDWR)),
        lambda: os.link(root / "plain", secret / "new"),
        lambda: os.link(files[0], root / "link"),
        lambda: os.rename(root / "plain", secret / "new"),
        lambda: os.rename(files[0], root / "out"),
        lambda: os.rename(files[0], files[1]),
        lambda: calls.rename(root / "plain", files[0], calls.EXCHANGE),
        lambda: os.truncate(files[0], 5),
        lambda: os.truncate(root / "link", 5),
        lambda: files[0].write_bytes(b""),
        lambda: os.chmod(files[0], 0o600),
        lambda: os.chown(files[0], 5, 6),
        lambda: os.setxattr(files[0], "user.note", noise(700)),
        lambda: os.listxattr(files[0]),
        lambda: folder.rmdir(),
        lambda: [path.unlink() for path in folder.iterdir()],
        lambda: folder.rmdir(),
        lambda: [path.unlink() for path in files[1::2]],
        lambda: secret.rmdir(),
        lambda: os.rename(secret, root / "moved/secret"),
    ]
    return [outcome(step) for step in steps]


@pytest.mark.parametrize(("features", "count"), [("", 3), ("", 300), (",^dir_index", 300)])
def test_changes_without_a_key_are_the_kernels(lab, features, count):
    image = lab.image(features=f"encrypt{features}")
    with lab.kernel(image) as root:
        secret = make_secret(root)
        for name in [*map(str, range(count)), "n" * 255, "m" * 255]:
            (secret / name).write_bytes(noise(5000))
        samples.create_all(secret / "folder", "ab")
        (secret / "link").symlink_to("target")
    twin = image.copy("twin")
    with lab.kernel(twin) as root:
        expected = changes_without_a_key(root)
    assert "ENOKEY" in expected
    mount = lab.mount(image)
    assert changes_without_a_key(mount.root) == expected
    mount.unmount()
    image.assert_clean()

    with lab.kernel(image) as ours, lab.kernel(twin) as theirs:
        add_key(ours)
        add_key(theirs)
        unrelated = ("inode", "mtime", "ctime")
        tree.assert_same(tree.snapshot(theirs), tree.snapshot(ours), "with the key", unrelated)


def test_finishing_a_truncation_keeps_the_last_block(lab):
    image = lab.image(features="encrypt")
    with lab.kernel(image) as root:
        path = make_secret(root) / "file"
        path.write_bytes(noise(50_000))
        number = path.stat().st_ino
    image.debugfs(f"sif <{number}> size 5001", f"ssv last_orphan {number}", write=True)
    lab.mount(image).unmount()
    image.assert_clean()
    with lab.kernel(image) as root:
        add_key(root)
        assert_holds(root / "secret/file", noise(50_000)[:5001])
