"""In the guest: a client's own process sends the NVMe commands."""

import re
import struct

import pytest

from harness.host import KIB, MIB, SCRIPTS
from harness.image import Image
from harness.lane_lab import image_with_files

READS = 100
READ_COMMAND = re.compile(r"^ *(\S+)-\d+ .*nsid=1.*cmd=\(nvme_cmd_read ", re.MULTILINE)
STEPS = f"source {SCRIPTS / 'lane_guest.sh'}\n"


def growth(guest, name):
    before, after = (guest.json(f"{name}-{when}.json") for when in ("before", "after"))
    assert after["backend"] == "nvme"
    return {key: value - before["counters"][key] for key, value in after["counters"].items()}


def assert_read_by_the_client(guest, name):
    grown = growth(guest, name)
    # The first gets no ticket.
    assert (grown["lane_reads"], grown["lane_declined"]) == (READS - 1, 0)
    assert grown["device_reads"] < 5
    assert READ_COMMAND.findall(guest.text(f"{name}.trace")).count("lane_load") >= READS - 1
    # Passthrough has no part in the block layer's count of reads.
    before, after = (guest.text(f"{name}-{when}.stat").split()[0] for when in ("before", "after"))
    assert before == after


@pytest.mark.parametrize(("lba", "kernel"), [(512, "6.12"), (4096, "6.12"), (4096, "6.1")])
def test_passthrough_from_the_client_on_a_partition(lab, guest, lba, kernel):
    start, volume = MIB + 12 * KIB, image_with_files(lab).path.read_bytes()
    entry = struct.pack("<B3xB3xII", 0, 0x83, start // lba, len(volume) // lba)
    drive = Image(lab.new_path("drive"))
    table = bytes(446) + entry + bytes(48) + b"\x55\xaa"
    drive.path.write_bytes(table.ljust(start, b"\xa5") + volume)
    script = f"""
        mount_volume /dev/nvme0n1p1
        trace_reads partition {READS}
        trace_reads threaded {READS} threaded
        unmount_volume
        mount_volume /dev/ng0n1 -o partition=1,ro
        trace_reads option {READS}
        kill_beside_an_idle_client /dev/ng0n1 {"lone" if kernel == "6.1" else "threaded"}
    """
    guest.run(drive, STEPS + script, lba=lba, kernel=kernel)
    for name in ("partition", "option"):
        assert_read_by_the_client(guest, name)
    if kernel == "6.1":
        assert growth(guest, "threaded")["lane_reads"] == 0
    else:
        assert_read_by_the_client(guest, "threaded")


@pytest.mark.parametrize("multipath", [[], True])
def test_a_client_reads_on_across_controller_resets(lab, guest, multipath):
    """A command waits for a plain drive, and fails on one that has paths."""
    image = image_with_files(lab)
    script = f"""
        mount_volume /dev/ng0n1
        start_lane_load
        least_declined={int(bool(multipath))}
        for ((resets = 0; resets < 5 || $(counter lane_declined) < least_declined; resets++)); do
            ((resets < 100))
            echo 1 >/sys/class/nvme/nvme0/reset_controller
            await_lane_reads
        done
        kill $load
        wait $load
        trace_reads later {READS}
        unmount_volume
    """
    guest.run(image, STEPS + script, multipath=multipath)
    assert_read_by_the_client(guest, "later")
    image.assert_clean()


def test_programs_and_races_over_passthrough(lab, guest):
    image = lab.image()
    script = f"""
        mount_volume /dev/ng0n1
        {SCRIPTS}/lane_programs.sh write $mnt
        unmount_volume
        mount_volume /dev/ng0n1
        "$BUILD/aiosfs-run" {SCRIPTS}/lane_programs.sh read $mnt
        "$BUILD/aiosctl" stats $mnt --json >programs.json
        env -C $mnt "$BUILD/aiosfs-run" "$BUILD/tests/system/programs/racing_reader" direct 1
        unmount_volume
    """
    guest.run(image, script, parallel=True)
    first, last = (guest.json(name)["counters"] for name in ("programs.json", "stats.json"))
    assert 100 < first["lane_reads"] < last["lane_reads"] - 100
    image.assert_clean()


@pytest.mark.parametrize(("kernel", "takes_the_lane"), [("6.12", True), ("6.1", False)])
def test_threads_race_on_an_image_under_older_kernels(lab, guest, kernel, takes_the_lane):
    script = """
        mkdir -m 755 /run/host
        mount /dev/nvme0n1 /run/host
        mke2fs -q -t ext4 -b 4096 /run/host/image 16M
        mount_volume /run/host/image
        env -C $mnt "$BUILD/aiosfs-run" "$BUILD/tests/system/programs/racing_reader" direct 1
        unmount_volume
        umount /run/host
    """
    guest.run(lab.image(), script, kernel=kernel, parallel=True)
    assert (guest.json("stats.json")["counters"]["lane_reads"] > 0) == takes_the_lane
