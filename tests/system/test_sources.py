"""Whole disks, foreign formats, discard, and machines without io_uring."""

import bz2
import gzip
import json
import lzma
import os
import threading

import pytest

from harness import host, samples
from harness.calls import fsync_path, noise
from harness.host import AIOSCTL, MIB, WITHOUT_IO_URING, run, wait_until
from harness.image import Image


def disk_with(lab, table, volumes, sector=512):
    """`table` is for sfdisk, and `volumes` are the MiB at which ext volumes of 8 MiB begin."""
    disk = Image(lab.new_path("disk"))
    disk.path.write_bytes(bytes(48 * MIB))
    device = lab.loop(disk, "--sector-size", sector)
    run("sfdisk", "--no-reread", "--no-tell-kernel", device, input=table)
    run("losetup", "--detach", lab.loops.pop())
    for start in volumes:
        run(
            "mke2fs",
            "-qF",
            "-t",
            "ext2",
            "-b",
            4096,
            "-L",
            start,
            "-E",
            f"offset={start * MIB}",
            disk,
            "8M",
        )
    return disk


def probe(source, *arguments, wrapper=()):
    return json.loads(run(*wrapper, AIOSCTL, "probe", source, "--json", *arguments).stdout)


def assert_only_its_partition_changes(lab, disk, source, options, start):
    before = disk.path.read_bytes()
    mount = lab.mount(source, options)
    with pytest.raises(OSError, match="No space"):
        (mount.root / "filler").write_bytes(b"x" * 9 * MIB)
    mount.unmount()
    after = disk.path.read_bytes()
    first, end = start * MIB, (start + 8) * MIB
    assert (after[:first], after[end:]) == (before[:first], before[end:])
    volume = Image(lab.new_path("volume"))
    volume.path.write_bytes(after[first:end])
    volume.assert_clean()
    assert int(volume.inode_field("filler", "Size")) > 6 * MIB


@pytest.mark.parametrize(("label", "sector"), [("dos", 512), ("gpt", 512), ("gpt", 4096)])
@pytest.mark.parametrize("kind", ["image", "device"])
def test_the_only_ext_partition_is_found(lab, label, sector, kind):
    disk = disk_with(lab, f"label: {label}\n1MiB,8MiB\n9MiB,8MiB\n17MiB,8MiB\n", [9], sector)
    source = lab.loop(disk, "--sector-size", sector) if kind == "device" else disk
    assert_only_its_partition_changes(lab, disk, source, "", 9)


def test_among_several_partitions_one_must_be_named(lab):
    disk = disk_with(lab, "1MiB,8MiB\n9MiB,8MiB\n17MiB,,E\n18MiB,8MiB\n", [1, 18])
    for arguments in ([], ["-o", "partition=7"]):
        assert "partition=1 (8 MiB) or partition=5 (8 MiB)" in lab.refusal(disk, *arguments)
    assert "not an ext4" in lab.refusal(disk, "-o", "partition=2")
    assert "exclude" in lab.refusal(disk, "-o", "partition=1,offset=0", status=1)
    assert "no partitions" in lab.refusal(lab.image(), "-o", "partition=1")
    assert "ends before" in lab.refusal(disk, "-o", "offset=1G")
    assert "multiple of 512" in lab.refusal(lab.loop(disk), "-o", "offset=100")
    found = probe(disk, "-o", "partition=5")
    assert (found["label"], found["offset"], found["type"]) == ("18", 18 * MIB, "ext2")
    assert_only_its_partition_changes(lab, disk, disk, "partition=5", 18)


def test_a_volume_that_partitions_have_replaced_is_not_mounted(lab):
    disk = disk_with(lab, "1MiB,8MiB\n", [1])
    disk.write(1024, lab.image(48 * MIB).read(1024, 1024))
    assert "offset=0" in lab.refusal(disk)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"QFI\xfb\0\0\0\3", ["qcow2", "qemu-img"]),
        (bytes.fromhex("3aff26ed0100"), ["Android sparse", "simg2img"]),
        (lzma.compress(b"x"), ["xz", "unxz"]),
        (gzip.compress(b"x"), ["gzip", "gunzip"]),
        (bz2.compress(b"x"), ["bzip2", "bunzip2"]),
        (b"LUKS\xba\xbe\0\2", ["LUKS", "cryptsetup"]),
        (b"hsqs" + bytes(24) + b"\4\0", ["squashfs", "driver"]),
    ],
    ids=["qcow2", "sparse", "xz", "gzip", "bzip2", "luks", "squashfs"],
)
def test_a_foreign_format_is_named(lab, contents, words):
    path = lab.new_path("source")
    path.write_bytes(contents.ljust(MIB, b"\0"))
    message = lab.refusal(path)
    assert all(word in message for word in words), message


def used_mib(image):
    return image.path.stat().st_blocks * 512 / MIB


@pytest.mark.parametrize("kind", ["image", "device"])
@pytest.mark.parametrize("options", ["discard", "nodiscard", "backend=sync"])
def test_freed_space_is_given_back(lab, kind, options):
    image = lab.image(128 * MIB)
    mount = lab.mount(lab.loop(image) if kind == "device" else image, options)
    for name in ("kept", "doomed", "kept too"):
        (mount.root / name).write_bytes(noise(16 * MIB))
        fsync_path(mount.root / name)
    full = used_mib(image)
    (mount.root / "doomed").unlink()
    if options != "discard":
        mount.remount()
        assert used_mib(image) >= full
        assert "trimmed" in run("fstrim", "-v", mount.root).stdout
    wait_until(lambda: used_mib(image) < full - 15, "the space to be given back")
    assert mount.counters()["device_discarded_bytes"] >= 16 * MIB
    lab.verify(mount, image)


def test_trimming_beside_a_writer_costs_no_data(lab):
    mount = lab.mount(lab.image(16 * MIB, mke2fs=["-J", "size=4"]), "discard")
    is_done = threading.Event()

    def trim():
        while not is_done.is_set():
            run("fstrim", mount.root)

    trimmer = threading.Thread(target=trim)
    trimmer.start()
    try:
        for number in range(300):
            (mount.root / str(number % 30)).write_bytes(noise(200_000, number))
            fsync_path(mount.root / str(number % 30))
    finally:
        is_done.set()
        trimmer.join()
    lab.verify(mount)


def test_a_volume_with_errors_is_not_trimmed(lab):
    image = lab.image()
    image.debugfs("ssv state 3", write=True)
    mount = lab.mount(image)
    assert run("fstrim", mount.root, check=False).returncode != 0
    assert mount.counters()["device_discarded_bytes"] == 0


@pytest.mark.parametrize("kind", ["image", "device"])
def test_without_io_uring(lab, kind):
    image = lab.image(128 * MIB)
    source = lab.loop(image) if kind == "device" else image
    for option in ("backend=uring", "poll=sqpoll", "transport=uring"):
        assert option.partition("=")[0] in lab.refusal(
            source, "-o", option, wrapper=[WITHOUT_IO_URING]
        )
    assert "io_uring" in probe(source, wrapper=[WITHOUT_IO_URING])["faster_backend"]
    mount = lab.mount_as_given(source, "cache_size=8M", wrapper=[WITHOUT_IO_URING])
    stats = mount.stats()
    assert (stats["io_uring"], stats["backend"], stats["transport"]) == (False, "sync", "dev")
    samples.populate(mount.root / "samples")
    run(host.WORKLOAD, mount.root, "/usr/include/linux/usb", 2)
    lab.verify(mount, image)


@pytest.mark.parametrize(
    ("label", "parsed", "shown"),
    [
        (b'"\\\n\x1b[2J', '"\\\n\x1b[2J', r'"\\u000a\u001b[2J'),
        ("é\x9b2J\xa9".encode(), "é\x9b2J\xa9", "é\\u009b2J\xa9"),
        (b"\xff" + 14 * b"a" + b"\xc2", f"\xff{14 * 'a'}\xc2", rf"\u00ff{14 * 'a'}\u00c2"),
    ],
    ids=["C0 controls", "C1 controls", "not UTF-8"],
)
def test_a_label_cannot_break_json_or_drive_a_terminal(lab, label, parsed, shown):
    image = lab.image(mke2fs=["-L", os.fsdecode(label)])
    assert probe(image)["label"] == parsed
    assert f" {shown}\n" in run(AIOSCTL, "probe", image).stdout


def test_a_probe_agrees_with_a_mount_and_changes_nothing(lab):
    image = lab.image(mke2fs=["-t", "ext3", "-L", "mine"])
    before = image.digest()
    found = probe(image)
    assert image.digest() == before
    assert (found["type"], found["label"], found["uuid"]) == (
        "ext3",
        "mine",
        image.header()["Filesystem UUID"],
    )
    assert (found["writable"], found["in_use"], found["state"]) == (True, False, "clean")
    assert ("enable_uring" in found["faster_transport"]) == (found["transport"] == "dev")
    assert "ext3" in run(AIOSCTL, "probe", image).stdout

    mount = lab.mount_as_given(image)
    stats = mount.stats()
    assert (stats["backend"], stats["transport"]) == (found["backend"], found["transport"])
    assert probe(image)["in_use"]
    # The probe has made it clean.
    (mount.root / "file").touch()
    mount.crash()
    assert probe(image)["needs_replay"]

    assert "shared_blocks" in probe(lab.unwritable_image())["why_read_only"]
    assert not probe(lab.loop(lab.image(), "--read-only"))["writable"]
    assert run(AIOSCTL, "probe", lab.folder / "absent", check=False).returncode == 1
