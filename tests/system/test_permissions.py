"""Who may do what: modes, the suid and sgid bits, POSIX ACLs and inode flags."""

import errno
import os
import struct

import pytest

from harness.calls import (
    as_user,
    assert_holds,
    fails_with,
    fallocate,
    opened,
    permissions,
    umask,
)
from harness.host import run

ALICE, BOB, STAFF = 1001, 1002, 2000
ACCESS_ACL = "system.posix_acl_access"
# Version 2 file capabilities that permit CAP_NET_RAW.
CAPABILITY = struct.pack("<5I", 0x02000000, 1 << 13, 0, 0, 0)


def acl(path):
    return run("getfacl", "--omit-header", "--numeric", "--no-effective", path).stdout.split()


def make_file(path, mode, uid=0, gid=0):
    path.write_bytes(b"content")
    os.chown(path, uid, gid)
    path.chmod(mode)
    return path


def write(path):
    with opened(path, os.O_WRONLY) as fd:
        os.write(fd, b"x")


def allocate(path):
    with opened(path, os.O_WRONLY) as fd:
        fallocate(fd, 0, 0, 10_000)


CHANGES = {
    "write": write,
    "truncate": lambda path: os.truncate(path, 1),
    "O_TRUNC": lambda path: path.write_bytes(b""),
    "fallocate": allocate,
}


def test_modes_are_enforced_and_new_files_belong_to_their_maker(root):
    secret = make_file(root / "secret", 0o640, ALICE, STAFF)
    root.chmod(0o1777)
    with as_user(BOB):
        with fails_with(errno.EACCES):
            secret.read_bytes()
        with fails_with(errno.EPERM):
            secret.chmod(0o666)
        with fails_with(errno.EPERM):
            secret.unlink()
        (root / "mine").touch()
    with as_user(BOB, groups=[STAFF]):
        assert_holds(secret, b"content")
    assert ((root / "mine").stat().st_uid, (root / "mine").stat().st_gid) == (BOB, BOB)


def test_an_unprivileged_change_clears_suid_and_sgid(volume, root):
    for name, change in CHANGES.items():
        path = make_file(root / name, 0o6777)
        with as_user(ALICE):
            change(path)
    assert {name: permissions(root / name) for name in CHANGES} == dict.fromkeys(CHANGES, 0o777)
    volume.remount()
    assert {name: permissions(root / name) for name in CHANGES} == dict.fromkeys(CHANGES, 0o777)


def test_a_change_by_root_keeps_them(root):
    for name, change in CHANGES.items():
        change(make_file(root / name, 0o6777))
    assert {name: permissions(root / name) for name in CHANGES} == dict.fromkeys(CHANGES, 0o6777)


def test_chown_clears_them_except_on_directories(root):
    (root / "folder").mkdir()
    (root / "folder").chmod(0o6755)
    paths = [make_file(root / "program", 0o6755), make_file(root / "data", 0o2644), root / "folder"]
    for path in paths:
        os.chown(path, ALICE, STAFF)
    assert [permissions(path) for path in paths] == [0o755, 0o2644, 0o6755]


def test_a_change_drops_file_capabilities(root):
    for name, change in {**CHANGES, "chown": lambda path: os.chown(path, ALICE, -1)}.items():
        path = make_file(root / name, 0o755)
        os.setxattr(path, "security.capability", CAPABILITY)
        change(path)
        assert os.listxattr(path) == [], name


def test_an_sgid_directory_hands_down_its_group(root):
    shared = root / "shared"
    shared.mkdir()
    os.chown(shared, 0, STAFF)
    shared.chmod(0o2777)
    with as_user(ALICE):
        (shared / "folder").mkdir()
        (shared / "link").symlink_to("x")
        (shared / "outsider").touch(0o2755)
    with as_user(ALICE, groups=[STAFF]):
        (shared / "member").touch(0o2755)
    assert {path.lstat().st_gid for path in shared.iterdir()} == {STAFF}
    found = [permissions(shared / name) for name in ("folder", "outsider", "member")]
    assert found == [0o2755, 0o755, 0o2755]


def test_an_acl_grants_access_within_its_mask(volume, root):
    path = make_file(root / "file", 0o600)
    run("setfacl", "-m", f"u:{ALICE}:rw", path)
    assert permissions(path) == 0o660
    volume.remount()
    with as_user(ALICE):
        write(path)
    with as_user(BOB), fails_with(errno.EACCES):
        path.read_bytes()
    path.chmod(0o640)
    assert "mask::r--" in acl(path)
    with as_user(ALICE), fails_with(errno.EACCES):
        write(path)


def test_an_acl_that_a_mode_can_express_is_not_stored(root):
    path = make_file(root / "file", 0o600)
    run("setfacl", "-m", f"u:{ALICE}:r", path)
    assert os.listxattr(path) == [ACCESS_ACL]
    run("setfacl", "--set", "u::rwx,g::r,o::x", path)
    assert os.listxattr(path) == []
    assert permissions(path) == 0o741


def test_an_outsider_who_sets_an_acl_loses_sgid(root):
    template = make_file(root / "template", 0o755)
    run("setfacl", "-m", f"u:{BOB}:r", template)
    path = make_file(root / "file", 0o2755, ALICE, STAFF)
    with as_user(ALICE):
        os.setxattr(path, ACCESS_ACL, os.getxattr(template, ACCESS_ACL))
    assert permissions(path) == 0o755


def test_a_default_acl_is_inherited_and_overrides_the_umask(root):
    parent = root / "parent"
    parent.mkdir()
    run("setfacl", "-d", "--set", f"u::rwx,u:{ALICE}:rwx,g::rx,m::rwx,o::r", parent)
    with umask(0o077):
        (parent / "file").touch(0o666)
        os.mkfifo(parent / "fifo", 0o666)
        (parent / "folder").mkdir()
        (parent / "link").symlink_to("file")
    named = [f"user:{ALICE}:rwx", "group::r-x"]
    for name in ("file", "fifo"):
        assert acl(parent / name) == ["user::rw-", *named, "mask::rw-", "other::r--"]
    entries = ["user::rwx", *named, "mask::rwx", "other::r--"]
    assert acl(parent / "folder") == entries + [f"default:{entry}" for entry in entries]
    assert os.listxattr(parent / "link", follow_symlinks=False) == []

    run("setfacl", "--remove-default", parent)
    (parent / "later").touch()
    assert os.listxattr(parent / "later") == []


@pytest.mark.parametrize("flag", ["i", "a"], ids=["immutable", "append-only"])
def test_inode_flags_bind_even_root(lab, flag):
    image = lab.image()
    with lab.kernel(image) as root:
        make_file(root / "file", 0o644)
        (root / "folder").mkdir()
        (root / "folder/entry").touch()
        run("chattr", f"+{flag}", root / "file", root / "folder")
    mount = lab.mount(image)
    file, folder = mount.root / "file", mount.root / "folder"
    forbidden = [
        *(lambda change=change: change(file) for change in CHANGES.values()),
        file.unlink,
        lambda: file.chmod(0o600),
        lambda: file.rename(mount.root / "moved"),
        lambda: os.link(file, mount.root / "link"),
        lambda: os.setxattr(file, "user.a", b"1"),
        (folder / "entry").unlink,
    ]

    def append():
        with opened(file, os.O_WRONLY | os.O_APPEND) as fd:
            os.write(fd, b" and more")

    for addition in (append, (folder / "new").mkdir):
        if flag == "a":
            addition()
        else:
            forbidden.append(addition)
    for attempt in forbidden:
        with fails_with(errno.EPERM):
            attempt()
    assert_holds(file, b"content and more" if flag == "a" else b"content")
    lab.verify(mount)
