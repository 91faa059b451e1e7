"""NVMe passthrough, against a real driver and an emulated drive in a QEMU guest."""

import itertools
import struct

import pytest

from harness import tree
from harness.calls import assert_holds, noise
from harness.host import KIB, MIB
from harness.image import Image

PROGRAMS = """
    mount_volume /dev/ng0n1 -o cache_size=16M
    run_programs
    save_tree
    unmount_volume
    save_block_layer_writes
"""


def assert_passthrough(guest):
    stats = guest.json("stats.json")
    assert stats["backend"] == "nvme"
    assert stats["counters"]["device_writes"] > 0
    assert stats["counters"]["device_errors"] == 0
    assert guest.json("writes.json") == 0
    return stats


def assert_kernel_agrees(lab, guest, image):
    image.assert_clean()
    tree.assert_same(guest.json("tree.json"), lab.kernel_snapshot(image), "the host's kernel")


def give_payload(guest, size=3 * MIB + 1):
    payload = noise(size)
    (guest.folder / "payload").write_bytes(payload)
    return payload


def assert_stored(lab, image, name, payload):
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert_holds(root / name, payload)


@pytest.mark.parametrize(
    ("lba", "block_size", "limit_kib"), [(4096, 4096, 512), (512, 1024, 512), (512, 4096, 32)]
)
def test_programs_over_passthrough(lab, guest, lba, block_size, limit_kib):
    image = lab.image(300 * MIB, block=block_size)
    probe = "cat /sys/block/nvme0n1/queue/{logical_block_size,max_hw_sectors_kb} >drive"
    guest.run(image, PROGRAMS + probe, lba=lba, max_transfer=limit_kib)
    assert guest.text("drive").split() == [str(lba), str(limit_kib)]
    stats = assert_passthrough(guest)
    assert stats["fixed_buffers"] is True
    assert stats["counters"]["device_flushes"] > 0
    assert stats["counters"]["device_fua_writes"] > 0
    assert_kernel_agrees(lab, guest, image)


def test_iopoll_and_sqpoll(lab, guest):
    image = lab.image()
    payload = give_payload(guest)
    script = """
        for mode in iopoll sqpoll; do
            for backend in nvme uring; do
                name=$mode-$backend
                mount_volume /dev/nvme0n1 -o poll=$mode,backend=$backend
                dd if=payload of=$mnt/$name bs=256k oflag=direct conv=fsync status=none
                unmount_volume $name-write.json
                mount_volume /dev/nvme0n1 -o poll=$mode,backend=$backend
                cmp payload $mnt/$name
                unmount_volume $name-read.json
            done
        done
    """
    guest.run(image, script, tags=8, parallel=True)
    for mode, backend in itertools.product(["iopoll", "sqpoll"], ["nvme", "uring"]):
        for work in ("write", "read"):
            stats = guest.json(f"{mode}-{backend}-{work}.json")
            counters = stats["counters"]
            assert (stats["poll"], stats["backend"]) == (mode, backend)
            assert stats["fixed_buffers"] is True
            assert counters["device_errors"] == 0
            plain = counters["device_reads"] + counters["device_writes"]
            assert counters["device_polled_commands"] >= plain - counters["device_fua_writes"]
        assert_stored(lab, image, f"{mode}-{backend}", payload)


def test_linux_6_1_does_without_registered_buffers_and_the_ring_transport(lab, guest):
    image = lab.image(300 * MIB)
    script = """
        uname -r >release
        refused uring "$BUILD/aiosfs" /dev/ng0n1 $mnt -o transport=uring
        refused iopoll "$BUILD/aiosfs" /dev/ng0n1 $mnt -o poll=iopoll
    """
    guest.run(image, script + PROGRAMS, kernel="6.1")
    assert guest.text("release").startswith("6.1.")
    assert "uring" in guest.text("uring")
    assert "poll=iopoll" in guest.text("iopoll")
    stats = assert_passthrough(guest)
    assert stats["fixed_buffers"] is False
    assert stats["transport"] == "dev"
    assert_kernel_agrees(lab, guest, image)


def test_a_block_device_uses_its_ng_sibling_and_leaves_no_stale_cache(lab, guest):
    image = lab.image()
    payload = give_payload(guest)
    script = """
        # While it is open, the block device keeps its page cache.
        exec 3</dev/nvme0n1
        head -c 16M /dev/nvme0n1 >/dev/null
        mount_volume /dev/nvme0n1
        cp payload $mnt/file
        unmount_volume
        save_block_layer_writes
        debugfs -R 'cat file' /dev/nvme0n1 | cmp - payload
        mount_volume /dev/nvme0n1 -o backend=uring
        cmp payload $mnt/file
        unmount_volume forced.json
    """
    guest.run(image, script)
    assert_passthrough(guest)
    assert guest.json("forced.json")["backend"] == "uring"
    assert_stored(lab, image, "file", payload)


@pytest.mark.parametrize("lba", [512, 4096])
def test_a_partition_is_filled_without_touching_its_neighbours(lab, guest, lba):
    start, size = MIB + 12 * KIB, 16 * MIB
    front = bytearray(noise(start, 1))
    entry = struct.pack("<B3xB3xII", 0, 0x83, start // lba, size // lba)
    front[:512] = bytes(446) + entry + bytes(48) + b"\x55\xaa"
    back = noise(MIB, 2)
    partition = lab.image(size, mke2fs=["-m0"])
    drive = Image(lab.new_path("drive"))
    drive.path.write_bytes(front + partition.read(0, size) + back)
    payload = give_payload(guest)
    script = """
        mount_volume /dev/nvme0n1p1
        cp payload $mnt/file
        refused full dd if=/dev/zero of=$mnt/filler bs=256k
        unmount_volume
        save_block_layer_writes
        mount_volume /dev/nvme0n1p1 -o ro
        cmp payload $mnt/file
        unmount_volume cold.json
        "$BUILD/aiosctl" probe /dev/ng0n1 --json >probe.json
        mount_volume /dev/ng0n1 -o partition=1
        rm $mnt/filler
        fstrim $mnt
        unmount_volume trimmed.json
    """
    guest.run(drive, script, lba=lba)
    probe = guest.json("probe.json")
    assert (probe["backend"], probe["partition"], probe["offset"]) == ("nvme", 1, start)
    assert guest.json("trimmed.json")["counters"]["device_discarded_bytes"] > 4 * MIB
    assert drive.path.stat().st_blocks * 512 < start + size + MIB - 4 * MIB
    assert_passthrough(guest)
    assert "No space left" in guest.text("full")
    neighbours_intact = drive.read(0, start) == front and drive.read(start + size, MIB) == back
    assert neighbours_intact
    partition.write(0, drive.read(start, size))
    assert_stored(lab, partition, "file", payload)


def test_the_drive_has_one_user_at_a_time(lab, guest):
    image = lab.image()
    script = """
        mkdir /run/other
        mount /dev/nvme0n1 /run/other
        refused under-kernel "$BUILD/aiosfs" /dev/ng0n1 $mnt
        umount /run/other
        mount_volume /dev/ng0n1
        refused second "$BUILD/aiosfs" /dev/ng0n1 /run/other
        refused sibling "$BUILD/aiosfs" /dev/nvme0n1 /run/other
        refused kernel mount -t ext4 /dev/nvme0n1 /run/other
        unmount_volume
        mount -t ext4 /dev/nvme0n1 /run/other
        umount /run/other
    """
    guest.run(image, script)
    for name in ("under-kernel", "second", "sibling", "kernel"):
        assert any(words in guest.text(name) for words in ("already mounted", "in use", "busy"))
    image.assert_clean()


def test_blocks_smaller_than_the_lba_are_refused(lab, guest):
    image = lab.image(block=1024)
    before = image.digest()
    guest.run(image, 'refused message "$BUILD/aiosfs" /dev/ng0n1 $mnt', lba=4096)
    assert "smaller than" in guest.text("message")
    assert image.digest() == before


def test_an_ordinary_user_with_little_lockable_memory(lab, guest):
    image = lab.image(mke2fs=["-E", "root_owner=65534:65534"])
    payload = give_payload(guest)
    script = """
        become_nobody
        ulimit -l 4096
        refused denied "${as[@]}" "$BUILD/aiosfs" /dev/ng0n1 $mnt
        chown nobody /dev/nvme0n1 /dev/ng0n1
        mount_volume /dev/ng0n1
        "${as[@]}" dd if=payload of=$mnt/file bs=1M conv=fsync status=none
        unmount_volume
        save_block_layer_writes
        chown root /dev/ng0n1
        mount_volume /dev/nvme0n1
        "${as[@]}" cmp payload $mnt/file
        unmount_volume without-ng.json
        "${as[@]}" "$BUILD/aiosctl" probe /dev/nvme0n1 --json >probe.json
    """
    guest.run(image, script)
    assert "setfacl -m u:65534:rw /dev/ng0n1" in guest.json("probe.json")["faster_backend"]
    assert "Permission denied" in guest.text("denied")
    assert assert_passthrough(guest)["fixed_buffers"] is False
    assert guest.json("without-ng.json")["backend"] == "uring"
    assert_stored(lab, image, "file", payload)


def test_slot_reuse_loses_no_write(lab, guest):
    """Linux 6.12 reads a command that waited for a tag from its ring slot, however late."""
    script = """
        cat /sys/block/nvme0n1/mq/0/nr_tags >tags.json
        "$BUILD/tests/unit/nvme_slots" /dev/ng0n1
    """
    guest.run(lab.image(256 * MIB), script, tags=8, throttle=500, parallel=True)
    assert guest.json("tags.json") == 8


def test_fsynced_data_survives_a_kill_on_a_slow_drive_with_few_tags(lab, guest):
    image = lab.image()
    payload = give_payload(guest, 8 * MIB)
    script = """
        mount_volume /dev/ng0n1
        dd if=payload of=$mnt/file bs=1M conv=fsync status=none
        kill_daemon
        mount_volume /dev/ng0n1
        cmp payload $mnt/file
        unmount_volume
        save_block_layer_writes
    """
    guest.run(image, script, tags=8, throttle=500, max_transfer=8)
    assert assert_passthrough(guest)["counters"]["replayed_transactions"] > 0
    assert_stored(lab, image, "file", payload)
