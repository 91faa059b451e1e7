"""Passthrough while the drive is away: resets, changes of path, and a fabric that reconnects."""

import re
import struct

from harness import host
from harness.calls import assert_holds, noise
from harness.guest import Guest
from harness.host import KIB, MIB, SCRIPTS
from harness.image import Image

PAYLOAD = noise(11 * 96 * KIB)
FUA = 0x4000
VOLUME_BYTES = 512 * MIB
OWNED_BY_NOBODY = ["-E", "root_owner=65534:65534"]


def run(guest, image, script, *, parallel=True, **machine):
    (guest.folder / "payload").write_bytes(PAYLOAD)
    guest.run(image, f"source {SCRIPTS / 'outages.sh'}\n{script}", parallel=parallel, **machine)


def run_despite_nvme_loop(lab, guest, script):
    """Linux 6.12 oopses in a few of a hundred resets of nvme-loop under load. Only that is retried.

    Returns the guest that got through, and its drive.
    """
    for tries_left in (2, 1, 0):
        image = lab.image(VOLUME_BYTES)
        try:
            run(guest, image, script)
            break
        except AssertionError:
            oops = r"RIP: \w+:blk_mq_complete_request_remote.*nvme_loop_queue_response"
            if not (tries_left and re.search(oops, guest.text("console.log"), re.DOTALL)):
                raise
            guest = Guest(lab)
    return guest, image


def copy_sparsely(source, target, skip=0, seek=0):
    """Replaces what follows byte `seek` of the target."""
    places = f"if={source.path}", f"of={target.path}", f"skip={skip}B", f"seek={seek}B"
    host.run("dd", *places, "bs=64k", "conv=sparse")


def assert_back_on_passthrough(guest, name):
    before, after = (guest.json(f"{name}-{when}.json") for when in ("before", "after"))
    grown = {key: value - before["counters"][key] for key, value in after["counters"].items()}
    assert (after["backend"], after["fixed_buffers"], after["read_only"]) == ("nvme", True, False)
    assert after["counters"]["device_errors"] == 0
    assert grown["device_passthrough_commands"] > 0
    assert grown["device_fixed_buffer_commands"] > 0
    assert grown["device_retries"] == grown["device_resent_commands"] == 0
    # The block layer's counts of reads and writes, in which passthrough has no part.
    before, after = (guest.text(f"{name}-{when}.stat").split() for when in ("before", "after"))
    assert (before[0], before[4]) == (after[0], after[4])


def assert_ridden_out(lab, guest, volume, names):
    for name in names:
        assert_back_on_passthrough(guest, name)
    volume.assert_clean()
    with lab.kernel(volume, "ro") as root:
        for name in names:
            _, small, large = guest.text(f"{name}.load").split()
            for kind, size in (("small", int(small)), ("large", int(large))):
                expected = (PAYLOAD * (size // len(PAYLOAD) + 1))[:size]
                assert_holds(root / f"{name}-{kind}", expected)


def writes(trace):
    """The first LBA, the number of LBAs and the FUA bit of each write in the driver's trace."""
    found = re.findall(r"nvme_cmd_write slba=(\d+), len=(\d+), ctrl=(\w+)", trace)
    return [(int(lba), int(last) + 1, bool(int(bits, 16) & FUA)) for lba, last, bits in found]


def test_resets_of_a_multipath_drive(lab, guest):
    start = MIB + 12 * KIB
    volume = lab.image(VOLUME_BYTES, mke2fs=OWNED_BY_NOBODY)
    entry = struct.pack("<B3xB3xII", 0, 0x83, start // 4096, VOLUME_BYTES // 4096)
    front = bytes(446) + entry + bytes(48) + b"\x55\xaa" + noise(start - 512, 1)
    drive = Image(lab.new_path("drive"))
    drive.path.write_bytes(front)
    copy_sparsely(volume, drive, seek=start)
    script = """
        test -e /sys/block/nvme0c0n1
        until [[ -e /dev/nvme0n1p1 ]]; do sleep 0.1; done
        mount_volume /dev/nvme0n1p1 -o discard 2>/run/log
        ride_out partition reset_controller nvme0
        unmount_volume

        mount_volume /dev/ng0n1 -o poll=iopoll,ro 2>/run/log
        mount -i -o remount,rw $mnt
        until touch $mnt/writable; do sleep 0.1; done
        ride_out polled reset_controller nvme0
        unmount_volume

        become_nobody
        ulimit -l unlimited
        chown nobody /dev/ng0n1
        chmod o+r /dev/nvme0n1p1
        mount_volume /dev/nvme0n1p1 -o rw 2>/run/log
        ride_out user reset_controller nvme0
        unmount_volume
    """
    run(guest, drive, script, multipath=True)
    front_is_intact = drive.read(0, start) == front
    assert front_is_intact
    copy_sparsely(drive, volume, skip=start)
    assert_ridden_out(lab, guest, volume, ["partition", "polled", "user"])


def test_outages_of_a_multipath_fabric(lab, guest):
    script = """
        disk=nvme1n1
        create_target /dev/nvme0n1
        open_port loop
        connect loop
        mount_volume /dev/ng1n1 -o discard 2>/run/log
        ride_out reset reset_controller nvme1
        ride_out change pass_through_ana_state change

        open_port tcp
        set_ana_state tcp inaccessible
        connect tcp
        ride_out failover pass_through_ana_state inaccessible tcp
        echo 1 >/sys/class/nvme/nvme1/delete_controller
        ride_out reconnect take_target_away
        unmount_volume

        set_ana_state tcp inaccessible
        until grep -q inaccessible /sys/block/nvme1c2n1/ana_state; do sleep 0.1; done
        once_a_read_waits set_ana_state tcp optimized &
        mount_volume /dev/ng1n1 2>/run/log
        watch_recovery mounted

        start_load lost 2>lost
        close_port tcp
        await has_met_outage
        echo 1 >/sys/class/nvme/nvme2/delete_controller
        refused /dev/null wait $load
        unmount_after_failure
    """
    guest, image = run_despite_nvme_loop(lab, guest, script)
    assert_back_on_passthrough(guest, "mounted")
    assert any(words in guest.text("lost") for words in ("Input/output error", "Read-only"))
    # For the journal that the lost drive was left with.
    with lab.kernel(image):
        pass
    assert_ridden_out(lab, guest, image, ["reset", "change", "failover", "reconnect"])


def test_passthrough_outlasts_the_first_controller(lab, guest):
    """Linux goes on reading that one's freed log of allowed commands, which is zeroed here."""
    script = """
        disk=nvme1n1
        create_target /dev/nvme0n1
        open_port tcp
        connect tcp
        open_port loop
        connect loop
        mount_volume /dev/ng1n1 2>/run/log
        echo 1 >/sys/class/nvme/nvme1/delete_controller
        sleep 1
        watch_recovery deleted
        unmount_volume
    """
    run(guest, lab.image(), script, parallel=False, boot_option="init_on_free=1")
    assert_back_on_passthrough(guest, "deleted")


def test_outages_without_multipath_or_a_writable_block_device(lab, guest):
    image = lab.image(VOLUME_BYTES)
    script = """
        disk=nvme1n1
        create_target /dev/nvme0n1
        open_port tcp
        connect tcp
        test ! -e /sys/block/nvme1c1n1
        mount_volume /dev/ng1n1 -o discard 2>/run/log
        grep -q fuseblk.aiosfs /proc/mounts
        ride_out reconnect take_target_away
        unmount_volume
    """
    run(guest, image, script, boot_option=["nvme_core.multipath=0", "bdev_allow_write_mounted=0"])
    sectors_through_block_device = int(guest.text("reconnect-after.stat").split()[6])
    assert sectors_through_block_device == 0
    assert_ridden_out(lab, guest, image, ["reconnect"])


def test_the_queues_settings_are_followed_and_an_unsound_kernel_is_avoided(lab, guest):
    image = lab.image(64 * MIB)
    script = """
        queue=/sys/block/nvme0n1/queue
        # Prints what reaches the driver while the command runs.
        traced() {
            : >/sys/kernel/tracing/trace
            "$@"
            cat /sys/kernel/tracing/trace
        }
        store() {
            dd if=payload of=$mnt/$1 bs=2M conv=fsync status=none
        }
        mount -t tracefs trace /sys/kernel/tracing
        echo 1 >/sys/kernel/tracing/events/nvme/nvme_setup_cmd/enable

        # No drive of QEMU's has these two.
        echo 0 >/run/fua
        echo 48 >/run/chunk_sectors
        mount --bind /run/fua $queue/fua
        mount --bind /run/chunk_sectors $queue/chunk_sectors
        echo $((8 << 20)) >$queue/discard_max_bytes
        mount_volume /dev/ng0n1
        traced store chunked >chunked.trace
        traced fstrim $mnt >trim.trace

        echo 1 >/run/fua
        echo 0 >/run/chunk_sectors
        echo 16 >$queue/max_sectors_kb
        echo 'write through' >$queue/write_cache
        sleep 1.1
        traced store uncached >uncached.trace
        echo 'write back' >$queue/write_cache
        sleep 1.1
        traced store cached >cached.trace
        unmount_volume

        as=(setarch --uname-2.6)
        "${as[@]}" "$BUILD/aiosctl" probe /dev/ng0n1 --json >probe.json
        refused insisted "${as[@]}" "$BUILD/aiosfs" /dev/ng0n1 $mnt -o backend=nvme
    """
    run(guest, image, script, parallel=False)
    chunked, uncached, cached = (
        guest.text(f"{name}.trace") for name in ("chunked", "uncached", "cached")
    )
    assert {first // 6 == (first + count - 1) // 6 for first, count, _ in writes(chunked)} == {True}
    assert {has_fua for _, _, has_fua in writes(chunked)} == {False}
    assert guest.text("trim.trace").count("nvme_cmd_dsm") >= 6

    assert max(count for _, count, _ in writes(uncached)) == 4
    assert {has_fua for _, _, has_fua in writes(uncached)} == {False}
    assert "nvme_cmd_flush" not in uncached
    assert {has_fua for _, _, has_fua in writes(cached)} == {False, True}
    assert "nvme_cmd_flush" in cached

    probe = guest.json("probe.json")
    assert (probe["backend"], probe["faster_backend"]) == ("uring", "")
    assert "never sent" in probe["why_no_passthrough"]
    assert "never sent" in guest.text("insisted")
    image.assert_clean()
    with lab.kernel(image, "ro") as root:
        for name in ("chunked", "uncached", "cached"):
            assert_holds(root / name, PAYLOAD)


def test_under_mmp_no_write_lands_after_an_outage_that_outlasts_the_claim(lab, guest):
    image = lab.image(64 * MIB, features="mmp", mke2fs=["-E", "mmp_update_interval=1"])
    block = int(image.header()["MMP block number"])
    script = f"""
        create_target /dev/nvme0n1
        open_port tcp
        connect tcp
        mount_volume /dev/ng1n1 2>/run/log
        start_load lost 2>lost
        set_ana_state tcp inaccessible
        await has_met_outage
        sleep 12
        # As another host would.
        dd if=payload of=/dev/nvme0n1 bs=4k seek={block} count=1 oflag=direct status=none
        dd if=/dev/nvme0n1 bs=1M iflag=direct status=none | cksum >before
        set_ana_state tcp optimized
        until grep -q aborted /run/log; do sleep 0.1; done
        refused /dev/null wait $load
        dd if=/dev/nvme0n1 bs=1M iflag=direct status=none | cksum >after
        kill_daemon
    """
    run(guest, image, script)
    assert guest.text("before") == guest.text("after")
