"""docs/recipes.md, word for word."""

import io
import re
import shutil
import tarfile

import pytest

from harness.calls import assert_holds
from harness.host import MIB, NOBODY, PROJECT, run
from harness.image import Image
from test_compare import BRIEFLY

APPTAINER = PROJECT / "build/apptainer"
# Debian gives an ordinary user no sbin.
AS_A_USER = "PATH=$PWD/bin:/usr/bin:/bin\n"


def blocks(title):
    page = (PROJECT / "docs/recipes.md").read_text()
    section = page.partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


def ownership(path):
    status = path.lstat()
    return status.st_uid, status.st_gid, status.st_mode & 0o7777


def write_root_archive(path):
    members = [
        ("./etc", tarfile.DIRTYPE, 0, 0, 0o755),
        ("./etc/shadow", tarfile.REGTYPE, 0, 42, 0o640),
        ("./etc/shadow-", tarfile.LNKTYPE, 0, 42, 0o640),
        ("./passwd", tarfile.REGTYPE, 0, 0, 0o4755),
        ("./link", tarfile.SYMTYPE, 0, 0, 0o777),
        ("./home", tarfile.DIRTYPE, NOBODY, NOBODY, 0o2700),
        ("./tmp", tarfile.DIRTYPE, 0, 0, 0o1777),
        ("./dev/null", tarfile.CHRTYPE, 0, 0, 0o666),
    ]
    with tarfile.open(path, "w") as archive:
        for name, kind, uid, gid, mode in members:
            member = tarfile.TarInfo(name)
            member.type, member.uid, member.gid, member.mode = kind, uid, gid, mode
            member.linkname = "/etc/shadow" if kind == tarfile.SYMTYPE else "./etc/shadow"
            member.size, member.mtime = 4 * member.isreg(), 10**9
            archive.addfile(member, io.BytesIO(b"data"))
    return {name: tuple(owned) for name, _, *owned in members[:-1]}


def test_build_an_image_without_root(lab, sandbox):
    expected = write_root_archive(sandbox.folder / "root.tar") | {"etc/hostname": (0, 0, 0o644)}
    (recipe,) = blocks("Build an image without root")
    sandbox.run(f"{AS_A_USER}{recipe}\nmv root.img first.img; sleep 1\n{recipe}")
    image = Image(sandbox.folder / "root.img")
    assert image.digest() == Image(sandbox.folder / "first.img").digest()
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert {name: ownership(root / name) for name in expected} == expected


def test_edit_a_boards_image(lab, sandbox):
    board = Image(lab.new_path("board"))
    run("truncate", "-s", 66 * MIB, board)
    run("sfdisk", "-q", board, input="label: dos\n2048,65536\n67584,65536\n")
    files = lab.new_folder("files")
    (files / "etc/ssh").mkdir(parents=True)
    (files / "root").mkdir(0o700)
    (files / "etc/ssh/sshd_config").write_text("#PasswordAuthentication yes\n")
    for start in (MIB, 33 * MIB):
        run("mke2fs", "-qF", "-t", "ext4", "-d", files, "-E", f"offset={start}", board, "32M")
    before = sandbox.take(board, "board.img").read(0, 33 * MIB)
    (sandbox.folder / "key.pub").write_text("a key\n")
    sandbox.run(AS_A_USER + blocks("Edit a board's image")[0])
    assert board.read(0, 33 * MIB) == before
    with lab.kernel(board, f"ro,offset={33 * MIB}") as root:
        assert_holds(root / "etc/ssh/sshd_config", b"PasswordAuthentication no\n")
        assert ownership(root / "etc/ssh/sshd_config") == (0, 0, 0o644)
        assert ownership(root / "root/.ssh/authorized_keys") == (0, 0, 0o600)


@pytest.mark.needs_outside_files
@pytest.mark.skipif(not APPTAINER.exists(), reason="tools/check installs Apptainer with micromamba")
def test_an_apptainer_overlay(lab, sandbox, stage):
    tree = sandbox.folder / "tree"
    (tree / "bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", tree / "bin/sh")
    (tree / "bin/cat").symlink_to("sh")
    (sandbox.folder / "apptainer").mkdir()
    prepare = f"""
        mount --bind {APPTAINER} apptainer
        mount --bind {stage}/usr/local /usr/local
    """
    script = f"""
        PATH=$PWD/apptainer/bin:/usr/bin:/bin:/usr/sbin
        export APPTAINER_TMPDIR=$PWD APPTAINER_CONFIGDIR=$PWD/config APPTAINER_CACHEDIR=$PWD/cache
        apptainer -q build container.sif tree
        {blocks("An Apptainer overlay")[0]}
        PATH=/usr/local/libexec/aiosfs:$PATH apptainer exec --overlay overlay.img container.sif \\
            sh -c 'cat /notes; cat /proc/[0-9]*/comm'
        released overlay.img
    """
    lines = sandbox.run(script, prepare=prepare).stdout.splitlines()
    assert {"kept", "aiosfs-broker"} <= set(lines)
    with lab.kernel(sandbox.folder / "overlay.img") as root:
        assert_holds(root / "upper/notes", b"kept\n")


def test_a_systemd_mount_unit(lab, guest, stage):
    """Under a systemd of its own, which with no udev must not wait for devices."""
    unit, commands = blocks("A systemd mount unit")
    (guest.folder / "unit").write_text(unit)
    run("cp", "-a", stage, guest.folder / "stage")
    script = f"""
        cp -a /usr/sbin /run/sbin
        cp -a stage/sbin/* /run/sbin
        mount --bind /run/sbin /usr/sbin
        mount --bind stage/usr/local /usr/local
        mount -t tmpfs none /mnt
        mount -t tmpfs none /etc/systemd/system
        mount -t cgroup2 none /sys/fs/cgroup
        mount -o remount,bind,ro /sys
        cp unit /etc/systemd/system/mnt-data.mount
        printf '[Unit]\\nDefaultDependencies=no\\n' >/etc/systemd/system/idle.target
        container=test unshare --pid --fork --mount-proc --kill-child \\
            /lib/systemd/systemd --unit=idle.target &
        until [[ -S /run/systemd/private ]]; do sleep 0.2; done
        manager=$(</proc/$!/task/$!/children)
        sudo() {{ nsenter --target $manager --pid --mount "$@"; }}
        {commands}
        sudo findmnt -no FSTYPE,OPTIONS /mnt/data >shown
        sudo sh -c 'echo kept >/mnt/data/file'
        sudo systemctl stop mnt-data.mount
        e2fsck -fn /dev/nvme0n1
    """
    image = lab.image()
    guest.run(image, script)
    assert re.match(r"fuseblk.aiosfs +rw,nosuid,nodev,noatime", guest.text("shown"))
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "file", b"kept\n")


def test_compare_on_an_nvme_drive(lab, guest):
    """The guest's drive has another number, and one short workload will do."""
    (recipe,) = blocks("Compare with ext4 on your own NVMe drive")
    script = f"""
        sudo() {{ "$BUILD/$1" "${{@:2}}" {" ".join(BRIEFLY)} --only seqwrite; }}
        {recipe.replace("nvme1n1", "nvme0n1")}
    """
    guest.run(lab.image(128 * MIB), script)
    rows = guest.json("aiosfs-compare.json")["results"][0]["rows"]
    assert [row["setup"]["backend"] for row in rows if row["kind"] == "aiosfs"] == ["nvme"]
    assert "ext4" in guest.text("aiosfs-compare.html")
