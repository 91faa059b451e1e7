"""ext4's own options, given or stored in the superblock, beside the kernel with the same ones."""

import errno
import os
import stat

import pytest

from harness.calls import as_user, fails_with, fsync_path, noise
from harness.host import AIOSCTL, MIB, NOBODY, mounts, run, wait_until

USER, GROUP, FOLDERS_GROUP = 1234, 2345, 3456
LARGE_ID = 70_000

WITHOUT_EFFECT = """
    acl user_xattr barrier barrier=0 barrier=1 nobarrier block_validity noblock_validity
    journal_checksum nojournal_checksum auto_da_alloc auto_da_alloc=0 noauto_da_alloc delalloc
    nodelalloc dioread_lock dioread_nolock nodioread_nolock init_itable init_itable=20
    noinit_itable inlinecrypt inode_readahead_blks=0 inode_readahead_blks=0x40 journal_ioprio=7
    data=writeback journal_async_commit jqfmt=vfsold jqfmt=vfsv0 jqfmt=vfsv1 noquota usrjquota=
    grpjquota= max_batch_time=0 min_batch_time=+5 mb_optimize_scan=1 nombcache no_mbcache
    no_prefetch_block_bitmaps prefetch_block_bitmaps stripe=32 warn_on_error nowarn_on_error bh
    nobh check=none nocheck i_version journal=8 mblk_io_submit nomblk_io_submit oldalloc orlov
    reservation noreservation data_err=ignore commit=0 commit=999999
"""


def stored(lab, *requests, size=32 * MIB, **how):
    """An image whose superblock has had these fields set, or these flags given to tune2fs."""
    image = lab.image(size, **how)
    for request in requests:
        if request.startswith("-"):
            run("tune2fs", *request.split(), image)
        else:
            image.debugfs(f"ssv {request}", write=True)
    return image


def as_the_kernel(lab, image, options, observe):
    """What `observe` returns on a mount, which must be the same on the kernel's."""
    twin = image.copy("twin")
    with lab.kernel(twin, options or "rw") as root:
        expected = observe(root)
    mount = lab.mount(image, f"kernel,{options}")
    assert observe(mount.root) == expected
    mount.unmount()
    image.assert_clean()
    return expected


def new_groups(root):
    found = {}
    for name, mode in (("plain", 0o777), ("setgid", 0o2777)):
        folder = root / name
        folder.mkdir()
        os.chown(folder, 0, FOLDERS_GROUP)
        folder.chmod(mode)
        with as_user(USER, GROUP):
            (folder / "file").touch()
            (folder / "folder").mkdir()
            (folder / "link").symlink_to("file")
            os.mkfifo(folder / "pipe")
        for path in folder.iterdir():
            status = path.lstat()
            found[f"{name}/{path.name}"] = (status.st_gid, bool(status.st_mode & stat.S_ISGID))
    return found


@pytest.mark.parametrize(
    ("requests", "options", "inherits"),
    [
        ([], "grpid", True),
        ([], "nogrpid,bsdgroups", True),
        ([], "grpid,sysvgroups", False),
        (["-o bsdgroups"], "", True),
        (["-o bsdgroups"], "nogrpid", False),
        (["mount_opts ,=x,debug,sb=1,grpid"], "", True),
        (["mount_opts grpid"], "nogrpid", False),
        (["-o bsdgroups", "mount_opts nogrpid"], "", False),
        (["mount_opts grpid,nonsense"], "", False),
        (["mount_opts grpid,noatime"], "", False),
        (["mount_opts grpid,noacl"], "", False),
        (["-o bsdgroups", "mount_opts nogrpid,commit=soon"], "", True),
    ],
)
def test_grpid(lab, requests, options, inherits):
    found = as_the_kernel(lab, stored(lab, *requests), options, new_groups)
    assert found["plain/file"] == (FOLDERS_GROUP if inherits else GROUP, False)
    assert found["setgid/folder"] == (FOLDERS_GROUP, not inherits)


def reaches_the_reserve(root, uid=USER):
    root.chmod(0o777)
    with as_user(uid, uid, [GROUP]), fails_with(errno.ENOSPC):
        (root / "file").write_bytes(bytes(32 * MIB))
    return (root / "file").stat().st_size > 16 * MIB


@pytest.mark.parametrize(
    ("requests", "options", "reaches"),
    [
        ([], f"resuid={USER}", True),
        ([], f"resgid={GROUP:#x}", True),
        ([], f"resuid={USER},resuid=1,resgid=1", False),
        ([f"-u {USER}"], "", True),
        ([f"-g {GROUP}"], "", True),
        ([f"-u {USER} -g {GROUP}"], "resuid=0,resgid=0", False),
        ([f"mount_opts resuid={USER}"], "", True),
    ],
)
def test_who_gets_the_reserved_blocks(lab, requests, options, reaches):
    image = stored(lab, *requests, mke2fs=["-m50"])
    assert as_the_kernel(lab, image, options, reaches_the_reserve) == reaches


def test_a_stored_reserved_user_has_32_bits(lab):
    image = stored(
        lab, f"def_resuid {LARGE_ID & 0xFFFF}", mke2fs=["-m50"], features="^metadata_csum"
    )
    image.write(1024 + 0x284, bytes([LARGE_ID >> 16]))
    assert reaches_the_reserve(lab.mount(image, "kernel").root, LARGE_ID)


@pytest.mark.parametrize(("requests", "options"), [([], "nouid32"), (["-o uid16"], "")])
def test_nouid32(lab, requests, options):
    def owners(root):
        os.chown(root / "given", LARGE_ID, LARGE_ID)
        (root / "changed").chmod(0o600)
        return [((root / name).stat().st_uid, (root / name).stat().st_gid) for name in names]

    names = ("left", "changed", "given")
    image = stored(lab, *requests)
    for name in names:
        fields = (f"sif {name} {field} {LARGE_ID}" for field in ("uid", "gid"))
        image.debugfs(f"write /dev/null {name}", *fields, write=True)
    assert as_the_kernel(lab, image, options, owners)[0] == (LARGE_ID & 0xFFFF,) * 2
    for each in (image, type(image)(image.path.with_name("twin"))):
        for field in ("User", "Group"):
            on_disk = [int(each.inode_field(name, field)) for name in names]
            assert on_disk == [LARGE_ID, LARGE_ID & 0xFFFF, NOBODY]


def size_of_a_full_folder(root):
    (root / "folder").mkdir()
    with fails_with(errno.ENOSPC):
        for number in range(2000):
            (root / "folder" / f"{number:0200}").touch()
    return (root / "folder").stat().st_size


@pytest.mark.parametrize("features", ["dir_index", "^dir_index"])
@pytest.mark.parametrize("kib", [1, 8, 13, 64])
def test_max_dir_size_kb(lab, features, kib):
    image = stored(lab, features=features)
    size = as_the_kernel(lab, image, f"max_dir_size_kb={kib}", size_of_a_full_folder)
    assert kib <= size // 1024 < kib + 4


def test_acls_and_user_xattrs_need_no_stored_default(lab):
    def names(root):
        run("setfacl", "-m", f"u:{USER}:r", root)
        os.setxattr(root, "user.key", b"value")
        return sorted(os.listxattr(root))

    assert len(as_the_kernel(lab, stored(lab, "default_mount_opts 0"), "", names)) == 2


@pytest.mark.parametrize(
    ("requests", "options", "mode"),
    [
        (["-o journal_data"], "", "journal"),
        (["-o journal_data"], "data=ordered", "ordered"),
        (["-o journal_data", "mount_opts data=ordered"], "", "ordered"),
        (["-o journal_data_writeback", "mount_opts data=journal"], "", "journal"),
        (["-o journal_data", "-O ^has_journal"], "", "ordered"),
        (["mount_opts data=journal", "-O ^has_journal"], "", "ordered"),
    ],
)
def test_the_stored_journalling_mode_holds_after_a_remount_too(lab, requests, options, mode):
    image = stored(lab, *requests)
    with lab.kernel(image, options or "rw") as root:
        device = mounts()[root]["source"].removeprefix("/dev/")
        with open(f"/proc/fs/ext4/{device}/options") as file:
            assert ("data=journal\n" in file.read()) == (mode == "journal")
    mount = lab.mount_on("device", image, f"ro,{options}")
    run("mount", "-i", "-o", "remount,rw", mount.root)
    (mount.root / "file").write_bytes(noise(MIB))
    fsync_path(mount.root / "file")
    assert mount.stats()["data"] == mode
    assert (mount.counters()["log_data_blocks"] >= 256) == (mode == "journal")
    lab.verify(mount)


def test_a_stored_discard(lab):
    mount = lab.mount(stored(lab, "-o discard"))
    (mount.root / "file").write_bytes(noise(4 * MIB))
    fsync_path(mount.root / "file")
    (mount.root / "file").unlink()
    wait_until(lambda: mount.counters()["device_discarded_bytes"] >= 4 * MIB, "the discard")
    lab.verify(mount)


@pytest.mark.parametrize(
    ("requests", "options", "policy"),
    [
        (["-e continue"], "", "remount-ro"),
        (["mount_opts errors=continue"], "", "remount-ro"),
        (["-e panic"], "", "panic"),
        (["mount_opts errors=panic"], "", "panic"),
        (["-e panic", "mount_opts errors=continue"], "", "remount-ro"),
        (["-e panic"], "errors=continue", "continue"),
    ],
)
def test_a_volume_can_only_make_errors_stricter(lab, requests, options, policy):
    image = stored(lab, *requests)
    image.debugfs("write /dev/null bad", write=True)
    image.flip(image.inode_offset("bad") + 0x10)
    mount = lab.mount(image, options)
    with pytest.raises(OSError, match="bad"):
        (mount.root / "bad").stat()
    if policy == "panic":
        assert mount.wait() == 1
        return
    assert mount.stats()["read_only"] == (policy == "remount-ro")
    result = run(AIOSCTL, "remount", mount.root, "-o", "errors=panic", check=False)
    assert "cannot change after an error" in result.stderr


@pytest.mark.parametrize(
    "words",
    ["allow_other,suid,dev", "kernel", "fakeroot", "uid=7", "ro", "offset=4096", "lockfile=lock"],
)
def test_a_volume_can_set_only_ext4s_options(lab, monkeypatch, words):
    monkeypatch.chdir(lab.folder)
    plain, mount = lab.mount(stored(lab)), lab.mount(stored(lab, f"mount_opts {words}"))
    assert mounts()[mount.root]["options"] == mounts()[plain.root]["options"]
    assert mount.root.stat().st_uid == 0
    assert not (lab.folder / "lock").exists()
    assert f'"{words.split(",")[0]}" is no option' in mount.log()


@pytest.mark.parametrize(
    ("text", "message", "inherits"),
    [
        (b"\x1b[2J\n\xff" + b"x" * 58, '"?[2J??xxx', False),
        (b"usrjquota=a,grpid", "usrjquota cannot be honoured", True),
        (b"usrquota,grpid", "", True),
        (b"journal_path=/a,grpid", "journal_path cannot be honoured", True),
        (b"noload,grpid", "ignoring the norecovery", True),
        (b"," * 59 + b"grpid", "", True),
    ],
)
def test_a_stored_string_never_stops_the_mount(lab, text, message, inherits):
    image = lab.image(features="^metadata_csum")
    image.write(1024 + 0x200, text)
    mount = lab.mount(image, "kernel")
    assert (new_groups(mount.root)["plain/file"][0] == FOLDERS_GROUP) == inherits
    assert message in mount.log()
    assert len(mount.log().splitlines()) == bool(message)


def test_options_without_effect_are_accepted(lab):
    image, options = lab.image(), ",".join(WITHOUT_EFFECT.split())
    with lab.kernel(image, options):
        pass
    taken_back = "usrquota,usrjquota=a,grpjquota=b,dax,dax=inode,dax=never,nouser_xattr"
    mount = lab.mount(image, f"{taken_back},{options}")
    (mount.root / "file").touch()
    lab.verify(mount)
    assert mount.log() == ""


def test_values_that_the_kernel_refuses(lab):
    image, root = lab.image(), lab.new_folder()
    words = """barrier=x barrier= grpid=1 resuid=me resuid resgid=4294967295 commit=08 check
        journal_ioprio=8 inode_readahead_blks=3 mb_optimize_scan=2 data=none data_err=panic
        jqfmt=new dax=maybe max_dir_size_kb=4G max_dir_size_kb=4294967296 usrjquota stripe=-1"""
    for word in words.split():
        assert run("mount", "-t", "ext4", "-o", word, image, root, check=False).returncode != 0
        assert f"bad option {word}; it takes" in lab.refusal(image, "-o", word, status=1)


def test_what_cannot_be_honoured_is_refused_by_name(lab):
    image = lab.image()
    reasons = {
        "quotas": "usrjquota=aquota.user grpjquota=aquota.group",
        "memory": "dax dax=always",
        "debugging": "abort test_dummy_encryption debug_want_extra_isize=32",
        "always on": "nouser_xattr",
        "mount(8)": "bind rshared verity.roothash=00",
    }
    for reason, words in reasons.items():
        for word in words.split():
            line = lab.refusal(image, "-o", f"noquota,{word},noatime", status=1)
            assert word.partition("=")[0] in line
            assert reason in line.partition("cannot be honoured")[2]
