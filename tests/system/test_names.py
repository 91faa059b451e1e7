"""Making and removing names: files, directories, links and special files."""

import errno
import os
import socket
import stat

from harness.calls import assert_holds, fails_with, opened


def test_the_errors_of_the_namespace(root):
    (root / "abc").touch()
    (root / "folder/child").mkdir(parents=True)
    attempts = [
        (errno.ENOENT, os.stat, "ab"),
        (errno.ENOENT, os.stat, "abcd"),
        (errno.ENOENT, os.unlink, "absent"),
        (errno.ENOTDIR, os.stat, "abc/x"),
        (errno.ENOTDIR, os.rmdir, "abc"),
        (errno.EISDIR, os.unlink, "folder"),
        (errno.ENOTEMPTY, os.rmdir, "folder"),
        (errno.EEXIST, os.mkdir, "abc"),
        (errno.EEXIST, lambda path: os.open(path, os.O_CREAT | os.O_EXCL), "abc"),
        (errno.ENAMETOOLONG, os.mkdir, "n" * 256),
        (errno.ENAMETOOLONG, os.stat, "n" * 256),
    ]
    for code, call, name in attempts:
        with fails_with(code):
            call(root / name)


def test_any_bytes_make_a_name(volume, root):
    folder = os.fsencode(root / "folder")
    every_byte = bytes(byte for byte in range(1, 256) if byte != ord("/"))
    names = [b"n" * 255, every_byte, b"...", b" ", b"case", b"CASE"]
    os.mkdir(folder)
    for name in names:
        os.mkdir(folder + b"/" + name)
    volume.remount()
    assert sorted(os.listdir(folder)) == sorted(names)


def test_a_directory_counts_its_subdirectories(root):
    (root / "a/b").mkdir(parents=True)
    (root / "a/c").mkdir()
    (root / "a/file").touch()
    assert (root / "a").stat().st_nlink == 4
    (root / "a/b").rmdir()
    assert (root / "a").stat().st_nlink == 3


def test_a_listing_gives_types_and_real_inode_numbers(volume, root):
    (root / "file").touch()
    (root / "folder").mkdir()
    (root / "link").symlink_to("file")
    volume.remount()
    with os.scandir(root) as listing:
        entries = {entry.name: entry for entry in listing}
    assert entries["file"].is_file(follow_symlinks=False)
    assert entries["folder"].is_dir(follow_symlinks=False)
    assert entries["link"].is_symlink()
    for name, entry in entries.items():
        assert entry.inode() == int(volume.image.inode_field(name, "Inode"))


def test_hard_links_share_one_inode(root):
    (root / "first").write_bytes(b"one")
    (root / "folder").mkdir()
    os.link(root / "first", root / "folder/second")
    assert (root / "first").samefile(root / "folder/second")
    assert (root / "first").stat().st_nlink == 2
    (root / "folder/second").write_bytes(b"two")
    (root / "folder/second").unlink()
    assert (root / "first").stat().st_nlink == 1
    assert_holds(root / "first", b"two")


def test_a_file_has_at_most_65000_links(lab):
    image = lab.image()
    with lab.kernel(image) as root:
        (root / "file").touch()
        for number in range(64_998):
            os.link(f"{root}/file", f"{root}/{number}")
    mount = lab.mount(image)
    os.link(mount.root / "file", mount.root / "last")
    with fails_with(errno.EMLINK):
        os.link(mount.root / "file", mount.root / "too-many")
    mount.unmount()
    image.assert_clean()


def test_symlinks_in_the_inode_and_in_a_block(volume, root, block):
    lengths = (1, 59, 60, 61, block - 1)
    for length in lengths:
        (root / f"link{length}").symlink_to("t" * length)
    with fails_with(errno.ENAMETOOLONG):
        (root / "too-long").symlink_to("t" * block)
    volume.remount()
    for length in lengths:
        assert os.readlink(root / f"link{length}") == "t" * length
        assert ((root / f"link{length}").lstat().st_blocks == 0) == (length < 60)
    (root / "link59").unlink()
    (root / "link60").unlink()


def test_special_files(volume, root):
    nodes = {
        "fifo": (stat.S_IFIFO, 0),
        "old-numbers": (stat.S_IFCHR, os.makedev(240, 255)),
        "new-numbers": (stat.S_IFBLK, os.makedev(4095, 2**20 - 1)),
    }
    for name, (kind, device) in nodes.items():
        os.mknod(root / name, kind | 0o600, device)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(root / "socket"))
    volume.remount()
    for name, (kind, device) in nodes.items():
        status = (root / name).stat()
        assert (status.st_mode, status.st_rdev) == (kind | 0o600, device)
    assert (root / "socket").is_socket()
    with opened(root / "fifo", os.O_RDWR) as fd:
        os.write(fd, b"through")
        assert os.read(fd, 100) == b"through"
    (root / "old-numbers").unlink()


def test_a_reused_inode_starts_afresh(root):
    for turn in range(100):
        path = root / f"name{turn}"
        if turn % 2:
            path.mkdir()
            assert os.listdir(path) == []
        else:
            path.touch()
            assert path.read_bytes() == b""
            path.write_bytes(b"old")
        assert os.listxattr(path) == []
        os.setxattr(path, "user.old", b"old")
        (path.rmdir if turn % 2 else path.unlink)()
