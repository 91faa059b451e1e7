"""Passthrough on a drive that fails, and on one that records what it was told to make durable."""

import itertools
import os
import struct
from typing import NamedTuple

from harness.calls import assert_holds, noise
from harness.host import KIB, MIB, run

BLOCK = 4096
SECTOR = 512


def image_with_files(lab, *names):
    image = lab.image(16 * MIB, block=BLOCK)
    with lab.kernel(image) as root:
        for name in names:
            (root / name).write_bytes(name.encode().ljust(BLOCK))
    return image


def first_sector(image, name):
    return image.extents(name)[0].pblk * BLOCK // SECTOR


def test_bad_sectors_give_eio_after_bounded_retries_and_spare_the_rest(lab, guest):
    image = image_with_files(lab, "unreadable", "unwritable")
    script = """
        mount_volume /dev/ng0n1 2>log
        refused read cat $mnt/unreadable
        refused write dd if=/dev/zero of=$mnt/unwritable bs=4k count=1 conv=notrunc,fdatasync
        echo later | dd of=$mnt/later conv=fsync status=none
        unmount_after_failure
    """
    faults = [
        f"read:{first_sector(image, 'unreadable')}",
        f"write:{first_sector(image, 'unwritable')}",
    ]
    guest.run(image, script, fail=faults)
    assert "Input/output error" in guest.text("read")
    assert "Input/output error" in guest.text("write")
    assert "not everything could be written" in guest.text("unmount")
    assert "status 0x281" in guest.text("log")
    assert "status 0x280" in guest.text("log")
    stats = guest.json("stats.json")
    assert stats["read_only"] is False
    # Each went once to the block layer, which did the retrying.
    counters = stats["counters"]
    assert counters["device_retries"] == counters["device_errors"]
    assert counters["device_resent_commands"] == counters["device_errors"]
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "later", b"later\n")


def test_a_polled_command_that_fails_reaches_the_block_layer(lab, guest):
    """It is resent on the other ring, which has registered buffers of its own."""
    image = image_with_files(lab, "unreadable")
    script = """
        for mode in iopoll sqpoll; do
            mount_volume /dev/ng0n1 -o ro,poll=$mode 2>log
            dmesg --clear
            refused read cat $mnt/unreadable
            dmesg >$mode
            unmount_volume
        done
    """
    sector = first_sector(image, "unreadable")
    guest.run(image, script, fail=[f"read:{sector}"])
    for mode in ("iopoll", "sqpoll"):
        assert f"dev nvme0n1, sector {sector} " in guest.text(mode)


def test_a_failed_flush_is_never_a_successful_fsync(lab, guest):
    image = image_with_files(lab)
    script = """
        mount_volume /dev/ng0n1 -o commit_mode=overlap 2>log
        refused fsync python3 -IS $PROJECT/tests/system/scripts/sync_files.py $mnt >promised
        refused change mkdir $mnt/after
        unmount_after_failure
    """
    guest.run(image, script, good_flushes=4)
    assert "cannot flush" in guest.text("log")
    assert "os.fsync(fd)" in guest.text("fsync")
    assert "Input/output error" in guest.text("fsync")
    assert "Read-only file system" in guest.text("change")
    assert "error" in image.header()["Filesystem state"]
    promised = len(guest.text("promised").split())
    assert 1 <= promised <= 4
    with lab.kernel(image) as root:
        for number in range(1, promised + 1):
            assert_holds(root / f"file{number}", b"%d\n" % number)


def test_a_failed_read_and_a_failed_flush_over_fabrics(lab, guest):
    image = image_with_files(lab, "unreadable")
    bad = first_sector(image, "unreadable")
    # A piece past the volume's end gets no commands but the flushes.
    end = image.path.stat().st_size // SECTOR
    os.truncate(image, (end + 8) * SECTOR)
    script = f"""
        export_over_loop "0 $(drive_sectors) linear /dev/nvme0n1 0"
        mount_volume /dev/ng1n1 -o commit_mode=overlap 2>log
        replace_table "0 {bad} linear /dev/nvme0n1 0
            {bad} 8 flakey /dev/nvme0n1 {bad} 0 1000 1 error_reads
            {bad + 8} {end - bad} linear /dev/nvme0n1 {bad + 8}"
        refused read cat $mnt/unreadable
        echo before | dd of=$mnt/before conv=fsync status=none
        replace_table "0 {end} linear /dev/nvme0n1 0
            {end} 8 flakey /dev/nvme0n1 {end} 0 1000 1 error_writes"
        mkdir_unless_aborted $mnt/folder
        refused fsync sync $mnt
        unmount_after_failure
    """
    guest.run(image, script)
    assert "Input/output error" in guest.text("read")
    assert "Input/output error" in guest.text("fsync")
    assert "cannot flush" in guest.text("log")
    assert guest.json("stats.json")["read_only"] is True
    with lab.kernel(image) as root:
        assert_holds(root / "before", b"before\n")
        assert not (root / "folder").exists()


def test_a_drive_that_stops_writing_aborts_the_journal(lab, guest):
    image = image_with_files(lab)
    script = """
        healthy="0 $(drive_sectors) linear /dev/nvme0n1 0"
        export_over_loop "$healthy"
        mount_volume /dev/ng1n1 2>log
        echo before | dd of=$mnt/before conv=fsync status=none
        replace_table "0 $(drive_sectors) flakey /dev/nvme0n1 0 0 1000 1 error_writes"
        mkdir_unless_aborted $mnt/folder
        refused fsync sync $mnt
        replace_table "$healthy"
        refused change mkdir $mnt/after
        unmount_after_failure
    """
    guest.run(image, script)
    assert "Input/output error" in guest.text("fsync")
    assert "Read-only file system" in guest.text("change")
    assert "aborted" in guest.text("log")
    # This status says not to retry.
    assert guest.json("stats.json")["counters"]["device_retries"] == 0
    assert "error" in image.header()["Filesystem state"]
    with lab.kernel(image) as root:
        assert_holds(root / "before", b"before\n")
        assert not (root / "folder").exists()


def test_commands_that_time_out_and_reset_the_controller_lose_nothing(lab, guest):
    image = lab.image()
    payload = noise(2 * MIB)
    (guest.folder / "payload").write_bytes(payload)
    script = """
        mount_volume /dev/ng0n1
        echo 500 >/sys/block/nvme0n1/queue/io_timeout
        dd if=payload of=$mnt/file bs=1M conv=fsync status=none &
        writer=$!
        until [[ $(dmesg) == *'reset controller'* ]]; do sleep 0.1; done
        echo 60000 >/sys/block/nvme0n1/queue/io_timeout
        wait $writer
        unmount_volume
    """
    guest.run(image, script, throttle=30, max_transfer=8)
    counters = guest.json("stats.json")["counters"]
    assert counters["device_retries"] > 0
    assert counters["device_errors"] == 0
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        assert_holds(root / "file", payload)


class Logged(NamedTuple):
    offset: int
    data: bytes
    flags: int


FLUSH, FUA, MARK = 1, 2, 8


def read_write_log(path):
    """dm-log-writes lists a write only once a FLUSH or its own FUA has made it durable."""
    with path.open("rb") as log:
        _, _, count, sector = struct.unpack("<3QI", log.read(28))
        log.seek(sector)
        for _ in range(count):
            first, sectors, flags = struct.unpack_from("<3Q", log.read(sector))
            yield Logged(first * sector, log.read(sectors * sector), flags)


def recover(lab, image, replayer):
    if replayer == "aiosfs":
        lab.mount(image).unmount()
    elif replayer == "e2fsck":
        run("e2fsck", "-p", image)
    else:
        with lab.kernel(image):
            pass
    run("e2fsck", "-fn", image)


def test_flush_and_fua_reach_the_drive(lab, guest):
    image = image_with_files(lab)
    state = image.copy("state")
    # For an overlapped commit and for one in one write.
    payloads = [noise(80 * KIB + 1), noise(8 * KIB + 1)]
    for parity, payload in enumerate(payloads):
        (guest.folder / f"payload{parity}").write_bytes(payload)
    script = """
        truncate -s 32M /run/writes
        log=$(losetup --find --show /run/writes)
        export_over_loop "0 $(drive_sectors) log-writes /dev/nvme0n1 $log"
        mount_volume /dev/ng1n1
        for number in {1..6}; do
            cp payload0 $mnt/unsynced$number
            rm -f $mnt/unsynced$((number - 2))
            dd if=payload$((number % 2)) of=$mnt/synced$number bs=128k conv=fsync status=none
            dmsetup message under 0 mark synced
        done
        unmount_volume
        echo 1 >/sys/class/nvme/nvme1/delete_controller
        echo 0 >/sys/kernel/config/nvmet/subsystems/test/namespaces/1/enable
        dmsetup remove --noudevsync under
        sync
        cp --sparse=always /run/writes writes
    """
    guest.run(image, script)
    stats = guest.json("stats.json")
    assert stats["backend"] == "nvme"
    assert min(stats["counters"][key] for key in ("commits_one_write", "commits_overlapped")) > 0
    log = list(read_write_log(guest.folder / "writes"))
    for flag, least in ((FLUSH, 3), (FUA, 6), (MARK, 6)):
        assert sum(bool(entry.flags & flag) for entry in log) >= least

    promised = 0
    replayers = itertools.cycle(["aiosfs", "kernel", "e2fsck"])
    for entry in log:
        state.write(entry.offset, entry.data)
        # The log ends in a mark of its own.
        promised = min(promised + bool(entry.flags & MARK), 6)
        if not entry.flags & (FLUSH | FUA | MARK):
            continue
        cut = state.copy("cut")
        recover(lab, cut, next(replayers))
        with lab.kernel(cut, "ro") as root:
            for number in range(1, promised + 1):
                assert_holds(root / f"synced{number}", payloads[number % 2])
