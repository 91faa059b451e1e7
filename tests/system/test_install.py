"""What meson installs, and mount(8) and umount(8) with its helpers."""

import re
import shlex

import pytest

from harness import mapper
from harness.calls import assert_holds, noise
from harness.host import AIOSFS, MIB, PROJECT, run
from harness.sandbox import AS_NOBODY, with_helpers


def test_everything_is_installed(stage):
    assert {path.name for path in stage.rglob("*")} >= {
        *("aiosfs", "aiosctl", "aiosfs-compare", "fuse2fs", "60-aiosfs-nvme.rules"),
        *("aiosfs.1", "aiosctl.1", "aiosfs-compare.1", "mount.fuse.aiosfs.8", "completions"),
        *("aiosfs-run", "aiosfs-run.1", "fsck.fuse.aiosfs", "fsck.fuse.aiosfs.8"),
    }
    library = run(next(stage.rglob("bin/aiosfs-run")), "printenv", "LD_PRELOAD").stdout
    assert library.startswith(f"{stage}/")


def test_the_manual_has_every_option_of_the_help():
    options = run(AIOSFS, "--help").stdout.partition("Options")[2]
    columns = [line.strip().split("  ")[0] for line in options.splitlines()[1:-1]]
    names = {word.partition("=")[0] for column in columns for word in column.split(", ")}
    page = (PROJECT / "packaging/man/aiosfs.1").read_text()
    assert len(names) > 25
    assert [name for name in names if not re.search(rf"^\.B .*\b{name}\b", page, re.M)] == []


@pytest.mark.parametrize(
    ("words", "expected"), [("aiosctl pr", "probe"), ("aiosfs -o ro,fak", "ro,fakeroot")]
)
def test_completion(words, expected):
    script = """
        source "$0"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        "_$1" "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """
    result = run("bash", "-c", script, PROJECT / "packaging/completion.bash", *words.split())
    assert result.stdout == f"{expected}\n"


def test_mount_fstab_labels_and_an_umount_that_waits(lab, sandbox, stage):
    image = lab.image(128 * MIB, mke2fs=["-L", "aiosfs-test"])
    uuid, device = image.header()["Filesystem UUID"], lab.loop(image)
    unwritable = lab.unwritable_image()
    (sandbox.folder / "data").write_bytes(noise(20 * MIB))
    (sandbox.folder / "fstab").write_text(
        f"UUID={uuid} {sandbox.folder}/mnt fuse.aiosfs defaults,nofail,noexec 0 0\n"
    )
    # Tags resolve through links of our own, so that nothing scans this machine's disks.
    prepare = f"""
        echo EVALUATE=udev >blkid.conf
        export BLKID_CONF=$PWD/blkid.conf
        mkdir -p dev/disk/by-label dev/disk/by-uuid
        cp -a /dev/null /dev/urandom {device} dev/
        ln -s {device} dev/disk/by-label/aiosfs-test
        ln -s {device} dev/disk/by-uuid/{uuid}
        mount --bind dev /dev
        {with_helpers(stage)}
    """
    script = f"""
        use() {{
            cp data mnt/$1
            umount mnt
            denied grep -q needs_recovery <(dumpe2fs -h {device} 2>&1)
            e2fsck -fn {device} >/dev/null 2>&1
        }}
        mount -t fuse.aiosfs LABEL=aiosfs-test mnt
        findmnt -no OPTIONS mnt | grep allow_other | denied grep nosuid
        use by-label
        mount --fstab fstab mnt
        findmnt -no OPTIONS mnt | grep -q noexec
        mkdir bound
        mount --bind mnt bound
        umount bound
        use by-fstab
        aiosfs UUID={uuid} mnt
        use directly
        denied aiosfs LABEL=absent mnt
        mount -f -t fuse.aiosfs {device} mnt
        denied findmnt mnt
        mount -t fuse.aiosfs {unwritable} mnt
        umount -l mnt
        released {unwritable}
    """
    assert "mounting it read-only" in sandbox.run(script, wrapper="", prepare=prepare).stderr
    with lab.kernel(device, "ro") as root:
        for name in ("by-label", "by-fstab", "directly"):
            assert_holds(root / name, noise(20 * MIB))


@pytest.mark.parametrize("make", ["touch", "mkfifo"])
def test_umount_of_a_bind_mount_that_is_no_folder(lab, sandbox, stage, make):
    image = lab.image()
    script = f"""
        mount -t fuse.aiosfs {image} mnt
        {make} mnt/node
        touch first last
        mount --bind mnt/node first
        mount --bind mnt/node last
        umount first
        denied findmnt first
        umount mnt
        umount last && echo waited || echo could not wait
        denied findmnt last
        released {image}
    """
    result = sandbox.run(script, wrapper="", prepare=with_helpers(stage))
    assert result.stdout == ("waited\n" if make == "touch" else "could not wait\n")
    assert ("could not wait for its daemon" in result.stderr) == (make != "touch")
    image.assert_clean()


def test_root_can_umount_a_mount_that_is_closed_to_root(lab, sandbox, stage):
    image = sandbox.take(lab.image())
    script = f"""
        {AS_NOBODY} aiosfs image mnt
        denied ls mnt
        umount mnt || echo $?
        denied findmnt mnt
        released image
    """
    result = sandbox.run(script, wrapper="", prepare=with_helpers(stage))
    assert result.stdout == "32\n"
    assert "could not wait for its daemon" in result.stderr
    image.assert_clean()


def test_umount_from_another_pid_namespace_than_the_daemons(lab, sandbox, stage):
    image = lab.image()
    script = f"""
        mount -t fuse.aiosfs {image} mnt
        # The leak check needs a /proc of its own namespace.
        ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 unshare --pid --fork umount mnt || echo $?
        denied findmnt mnt
        released {image}
    """
    result = sandbox.run(script, wrapper="", prepare=with_helpers(stage))
    assert result.stdout == "32\n"
    assert "another PID namespace" in result.stderr
    image.assert_clean()


@pytest.mark.parametrize("kind", ["image", "device"])
def test_remounts_and_mount_all(lab, sandbox, stage, kind):
    image = lab.image()
    source = lab.loop(image) if kind == "device" else image
    (sandbox.folder / "fstab").write_text(f"{source} {sandbox.folder}/mnt fuse.aiosfs defaults\n")
    script = f"""
        mount --fstab fstab -a
        mount --fstab fstab -a
        echo data >mnt/file
        mount -o remount,ro mnt
        denied grep -q needs_recovery <(dumpe2fs -h {source} 2>&1)
        denied touch mnt/refused
        mount -o remount,rw mnt
        touch mnt/later
        umount mnt
        denied findmnt mnt
        mount -t fuse.aiosfs -o ro {source} mnt
        mount -o remount,noexec mnt
        denied touch mnt/refused
        mount -o remount,rw mnt
        touch mnt/last
        umount mnt
        mount -t fuse.aiosfs -o ro,norecovery,noexec {source} mnt
        mount -o remount,rw mnt || echo $?
        findmnt -no VFS-OPTIONS mnt | grep -q ^ro,.*noexec
        umount mnt
    """
    result = sandbox.run(script, wrapper="", prepare=with_helpers(stage))
    assert result.stdout == "32\n"
    assert "is read-only: it was mounted with norecovery" in result.stderr
    image.assert_clean()


def test_umount_of_a_block_device_reports_lost_pages(lab, sandbox, stage):
    script = f"""
        mount -t fuse.aiosfs {lab.loop(lab.image(16 * MIB))} mnt
        python3 -c "$PROGRAM" mnt/file {20 * MIB} >/dev/null
        umount mnt || echo $?
        denied findmnt mnt
    """
    prepare = f"{with_helpers(stage)}\nexport PROGRAM={shlex.quote(mapper.PROGRAM)}"
    assert sandbox.run(script, wrapper="", prepare=prepare).stdout == "32\n"
