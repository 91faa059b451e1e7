"""The ways in which programs call fuse2fs, most of them as an ordinary user."""

import os
import shutil
import signal

import pytest

from harness.calls import assert_holds, noise
from harness.host import GIB, MIB, NOBODY, SCRIPTS, WITHOUT_IO_URING, run, wait_until
from harness.image import Image
from harness.sandbox import AS_NOBODY

EXT3 = ["-t", "ext3"]
IN_USER_NAMESPACE = f"{AS_NOBODY} unshare --map-root-user --mount"
GUARD = noise(MIB, 7)


def overlay_image(lab):
    """As Apptainer makes them, with folders that only root may use."""
    source = lab.new_folder("tree")
    (source / "upper").mkdir()
    (source / "work/work").mkdir(parents=True)
    (source / "work/work").chmod(0)
    (source / "upper/old").write_bytes(b"old\n")
    return lab.image(mke2fs=[*EXT3, "-d", source])


def embed(lab, image, offset):
    whole = Image(lab.new_path("whole"))
    whole.path.touch()
    whole.write(max(offset - MIB, 0), GUARD[:offset])
    whole.write(offset, image.path.read_bytes() + GUARD)
    return whole


def extract(whole, image, offset):
    size = image.path.stat().st_size
    assert whole.read(max(offset - MIB, 0), min(offset, MIB)) == GUARD[:offset]
    assert whole.read(offset + size, 2 * MIB) == GUARD
    image.write(0, whole.read(offset, size))
    image.assert_clean()


@pytest.mark.parametrize("offset", [31, MIB, 5 * GIB + 4096])
def test_an_offset(lab, offset):
    """Scenario 10."""
    image = overlay_image(lab)
    whole = embed(lab, image, offset)
    mount = lab.mount(whole, f"offset={offset},discard")
    assert_holds(mount.root / "upper/old", b"old\n")
    with pytest.raises(OSError, match="No space"):
        (mount.root / "filler").write_bytes(b"x" * 64 * MIB)
    run("fstrim", mount.root)
    mount.unmount()
    extract(whole, image, offset)


@pytest.mark.parametrize("offset", [0, 5 * GIB + 4096])
@pytest.mark.parametrize("mode", ["user", "setuid"])
def test_apptainer(lab, sandbox, mode, offset):
    """Scenarios 8 and 10. In setuid mode the daemon may not open the image itself."""
    image = overlay_image(lab)
    whole = sandbox.take(embed(lab, image, offset))
    if mode == "setuid":
        os.chown(whole, 0, 0)
        whole.path.chmod(0o600)
    shutil.copy(SCRIPTS / "apptainer.py", sandbox.folder)
    work = "cat mnt/upper/old >mnt/work/work/new"
    result = sandbox.run(
        f"/usr/bin/python3 apptainer.py {mode} image mnt {offset} '{work}'",
        wrapper=IN_USER_NAMESPACE if mode == "user" else "",
    )
    assert result.stdout + result.stderr == ""
    extract(whole, image, offset)
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "work/work/new", b"old\n")


def test_an_impatient_unmount_loses_nothing(lab):
    """Scenario 3. Whether the signals come too late to matter is a matter of speed."""
    image = lab.image(GIB, mke2fs=[*EXT3, "-N", 1000])
    mount = lab.mount(image, "cache_size=1G")
    chunk = noise(MIB)
    with (mount.root / "file").open("wb", buffering=0) as file:
        for _ in range(400):
            file.write(chunk)
    seen = mount.counters()
    assert seen["device_written_bytes"] >= (400 - 50) * MIB
    assert seen["device_flushes"] >= 3
    run("umount", "-i", mount.root)
    os.kill(mount.pid, signal.SIGTERM)
    assert mount.wait() == 0
    image.assert_clean()
    with lab.kernel(image, "ro") as root, (root / "file").open("rb") as file:
        assert [piece == chunk for piece in iter(lambda: file.read(MIB), b"")] == [True] * 400


def test_singularity(lab, sandbox):
    image = overlay_image(lab)
    whole = sandbox.take(embed(lab, image, MIB))
    result = sandbox.run(f"""
        output=$(fuse2fs -o uid=$(id -u),gid=$(id -g),dev,suid,offset={MIB} image mnt)
        stat -c "$output%u:%g" mnt/upper/old
        echo new >>mnt/upper/old
        fusermount -u mnt
        released image
    """)
    assert result.stdout == f"{NOBODY}:{NOBODY}\n"
    extract(whole, image, MIB)
    assert image.inode_field("upper/old", "User") == "0"
    assert image.inode_field("upper/old", "Size") == "8"


def test_auto_unmount_as_a_user(lab, sandbox):
    """Repeated, since the watcher races with the kernel's closing of the connection."""
    sandbox.take(lab.image())
    sandbox.run("""
        is_mounted="grep -q ' $PWD/mnt fuse' /proc/self/mounts"
        for _ in $(seq 20); do
            fuse2fs image mnt -f -o auto_unmount &
            mounted mnt
            ls mnt
            kill -KILL $!
            timeout 30 sh -c "while $is_mounted; do sleep 0.02; done"
            released image
        done
    """)


@pytest.mark.parametrize(
    "call",
    [
        "fuse2fs --help 2>&1 | grep -q fakeroot || true; fuse2fs image mnt/ -o fakeroot,rw",
        "fuse2fs -o '' -s image mnt -o fakeroot -o uid=0,gid=0,noexec,nodev,nosuid",
        "fuse2fs image mnt -o fakeroot,auto_unmount,cache_size=1M,no_default_opts,timing",
    ],
    ids=["serenity", "scripts", "cluster"],
)
def test_fakeroot(lab, sandbox, call):
    """Scenario 14."""
    image = sandbox.take(lab.image(mke2fs=["-t", "ext2"]))
    result = sandbox.run(f"""
        {call}
        echo data >mnt/file
        chown 0:0 mnt/file
        chmod 4755 mnt/file
        echo more >>mnt/file
        findmnt -no OPTIONS mnt
        aiosctl umount mnt
    """)
    assert {"nosuid", "nodev"} <= set(result.stdout.split(","))
    assert result.stderr == ""
    assert [image.inode_field("file", key) for key in ("User", "Group", "Mode")] == [
        "0",
        "0",
        "04755",
    ]
    image.assert_clean()


def test_only_fakeroot_opens_roots_folders(lab, sandbox):
    """Scenario 15."""
    image = sandbox.take(overlay_image(lab))
    sandbox.run("""
        for options in rw fakeroot; do
            fuse2fs -o $options image mnt
            expect=$([[ $options == fakeroot ]] || echo denied)
            for folder in upper work/work; do
                $expect test -w mnt/$folder
                $expect touch mnt/$folder/new
            done
            aiosctl umount mnt
        done
    """)
    image.assert_clean()


def test_an_image_that_cannot_be_written(lab, sandbox):
    """Scenario 9, also as Debian's fuse-ext2 wrapper calls it."""
    image = sandbox.take(overlay_image(lab))
    image.path.chmod(0o444)
    before = image.digest()
    result = sandbox.run("""
        for options in ro fakeroot,ro fakeroot; do
            fuse2fs image mnt -o $options
            cat mnt/upper/old
            touch mnt/new 2>&1 || true
            aiosctl umount mnt
        done
    """)
    assert result.stdout.count("old\n") == result.stdout.count("Read-only file system") == 3
    assert result.stderr.count("mounting it read-only") == 1
    assert image.digest() == before


WORK = """
    mkdir tree
    echo one >tree/file
    ln tree/file tree/link
    setfacl -m u:$(id -u):r tree/file
    setfattr -n user.note -v kept tree/file
    fuse2fs -o "$options" image mnt
    rsync -aHAX tree mnt/
    [[ -z $(rsync -aHAXni tree mnt/) ]]
    git init -q -b main mnt/tree
    git -C mnt/tree add .
    git -C mnt/tree fsck 2>/dev/null
    aiosctl stats mnt --json
    aiosctl umount mnt
"""


@pytest.mark.parametrize(
    ("wrapper", "options", "owner", "has_rings"),
    [
        (f"prlimit --memlock={8 * MIB} {AS_NOBODY}", "workers=16", NOBODY, True),
        (f"{WITHOUT_IO_URING} {AS_NOBODY}", "fakeroot", 0, False),
        (IN_USER_NAMESPACE, "rw", 0, True),
        (IN_USER_NAMESPACE, "fakeroot,uid=0,gid=0", 1234, True),
    ],
    ids=["little-memlock", "no-io_uring", "namespace", "namespace-unmapped"],
)
def test_git_and_rsync(lab, sandbox, wrapper, options, owner, has_rings):
    image = sandbox.take(lab.image(mke2fs=["-E", f"root_owner={owner}:{owner}"]))
    # Without the kernel's ACL checks, it passes on no ACL in a user namespace.
    work = WORK.replace("setfacl", "true") if "uid=" in options else WORK
    result = sandbox.run(f"options={options}\n{work}", wrapper=wrapper)
    assert f'"io_uring": {str(has_rings).lower()}' in result.stdout
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert os.getxattr(root / "tree/link", "user.note") == b"kept"
        assert (root / "tree/.git/index").exists()


def test_fakeroot_can_change_what_the_namespace_has_no_owner_for(lab, sandbox):
    image = sandbox.take(lab.image(mke2fs=["-E", "root_owner=1234:1234"]))
    script = "fuse2fs -o fakeroot image mnt; touch mnt/new; aiosctl umount mnt"
    sandbox.run(script, wrapper=IN_USER_NAMESPACE)
    assert image.inode_field("new", "User") == "0"
    assert image.inode_field("/", "User") == "1234"


def test_as_the_upper_layer_of_fuse_overlayfs(lab, sandbox):
    """Scenario 18."""
    image = sandbox.take(overlay_image(lab))
    script = """
        mkdir -p lower/folder merged
        touch lower/{deleted,renamed,folder/inner}
        fuse2fs -o fakeroot image mnt
        for turn in change look; do
            fuse-overlayfs -f -o lowerdir=lower,upperdir=mnt/upper,workdir=mnt/work merged &
            mounted merged
            [[ $turn == look ]] || (cd merged; rm -r deleted folder; mv renamed new)
            echo merged/*
            umount merged
            wait
        done
        aiosctl umount mnt
    """
    assert sandbox.run(script, wrapper=IN_USER_NAMESPACE).stdout == "merged/new merged/old\n" * 2
    image.assert_clean()


@pytest.mark.parametrize("kind", ["ext2", "ext4"])
def test_an_idle_volume_is_whole_the_moment_that_it_is_unmounted(lab, kind):
    """Debian's package test, and scenario 4. The daemon is stopped, so that it can add nothing."""
    image = lab.image(mke2fs=["-t", kind])
    mount = lab.mount(image, "commit=1")
    (mount.root / "file").write_bytes(noise(5000))
    copy = lab.new_path("copy")

    def is_whole():
        # Neither tool replays the journal. e2fsck goes last: it also passes the untouched image.
        copy.unlink(missing_ok=True)
        run("debugfs", "-R", f"dump file {copy}", image, check=False)
        has_file = copy.exists() and copy.read_bytes() == noise(5000)
        return has_file and "? no" not in run("e2fsck", "-fn", image, check=False).stdout

    wait_until(is_whole, "the idle volume to be whole", 20)
    os.kill(mount.pid, signal.SIGSTOP)
    run("fusermount3", "-u", "-z", mount.root)
    assert is_whole()
    os.kill(mount.pid, signal.SIGCONT)
    assert mount.wait() == 0
    image.assert_clean()
