"""Damage that looks like the log's end is told from it by the whole commits that follow."""

import struct
from typing import NamedTuple

import pytest

from harness.calls import fsync_path, noise
from harness.host import MIB, run

BLOCK = 1024
MAGIC = 0xC03B3998
DESCRIPTOR, COMMIT, REVOKE = 1, 2, 5
FILES = 6
# Who writes the log, with which features and options.
WRITERS = {
    "kernel v3": ("kernel", "metadata_csum", "rw"),
    "kernel v1": ("kernel", "^metadata_csum", "journal_checksum"),
    "kernel async": ("kernel", "metadata_csum", "data=writeback,journal_async_commit"),
    "kernel plain": ("kernel", "^metadata_csum,^64bit", "rw"),
    "image": ("image", "metadata_csum", ""),
    "one write": ("device", "metadata_csum", ""),
    "overlap": ("device", "metadata_csum", "commit_mode=overlap"),
}
# A byte of a header, and the bits to flip there.
FLIPS = {
    "magic": (0, 0x10),
    "unknown type": (7, 0x40),
    "descriptor and commit swapped": (7, 0x03),
    "descriptor and revoke swapped": (7, 0x04),
    "sequence": (11, 0x01),
    "sequence, far": (8, 0x20),
}
TAG_FLIPS = {"last tag": (19, 0x08), "same UUID": (19, 0x02)}


class Header(NamedTuple):
    offset: int
    kind: int
    sequence: int


def log_offsets(image):
    runs = image.extents("<8>")
    return [(extent.pblk + n) * BLOCK for extent in runs for n in range(extent.length)][1:]


def transactions(image):
    """Return the headers of each transaction from the log's start, which must not wrap."""
    header = image.header()
    first = int(header["Journal sequence"], 16)
    found = {}
    for offset in log_offsets(image)[int(header["Journal start"]) - 1 :]:
        magic, kind, sequence = struct.unpack(">3I", image.read(offset, 12))
        if magic == MAGIC and sequence >= first:
            found.setdefault(sequence, []).append(Header(offset, kind, sequence))
    return list(found.values())


def commit_files(root, count):
    for number in range(count):
        (root / f"file{number}").write_bytes(noise(3000, number))
        fsync_path(root / f"file{number}")


def left_dirty(lab, image, writer="kernel", options="rw", count=FILES):
    if writer == "kernel":
        with lab.kernel(image, f"commit=600,{options}") as root:
            commit_files(root, count)
            return image.copy(lab.new_path("dirty").name)
    mount = lab.mount_on(writer, image, f"commit=600,{options}".rstrip(","))
    commit_files(mount.root, count)
    mount.crash()
    return image.copy(lab.new_path("dirty").name)


@pytest.fixture(params=WRITERS)
def dirty(request, lab):
    writer, features, options = WRITERS[request.param]
    return left_dirty(lab, lab.image(16 * MIB, block=BLOCK, features=features), writer, options)


def flip(image, offset, bits):
    image.write(offset, bytes([image.read(offset, 1)[0] ^ bits]))


def assert_refused(lab, image):
    before = image.digest()
    assert "log is damaged" in lab.refusal(image)
    assert image.digest() == before


def replayed(lab, image):
    mount = lab.mount(image, "ro")
    count = mount.counters()["replayed_transactions"]
    mount.unmount()
    return count


def test_a_damaged_header_before_whole_commits_is_reported(lab, dirty):
    log = transactions(dirty)
    for header in (log[0][0], log[2][0], log[2][-1]):
        flips = FLIPS | (TAG_FLIPS if header.kind == DESCRIPTOR else {})
        for name, (at, bits) in flips.items():
            print(header, name)
            flip(dirty, header.offset + at, bits)
            assert "log is damaged" in lab.refusal(dirty, "-o", "ro")
            flip(dirty, header.offset + at, bits)
    assert replayed(lab, dirty) == len(log)


def test_a_lost_stretch_is_reported_and_norecovery_reads_the_volume(lab, dirty):
    log = transactions(dirty)
    dirty.write(log[1][0].offset, bytes(log[-2][-1].offset - log[1][0].offset))
    assert_refused(lab, dirty)
    mount = lab.mount(dirty, "norecovery")
    assert (mount.root / "lost+found").is_dir()
    mount.unmount()


def test_a_torn_last_transaction_is_the_end(lab, dirty):
    log = transactions(dirty)
    for header in log[-1]:
        block = dirty.read(header.offset, BLOCK)
        dirty.write(header.offset, bytes(BLOCK))
        assert replayed(lab, dirty) == len(log) - 1
        dirty.write(header.offset, block)


@pytest.mark.parametrize("checksums", ["", "-c -v 2", "-c -v 3"], ids=["none", "v2", "v3"])
def test_a_damaged_revoke_block_before_a_long_transaction(lab, checksums):
    image = lab.image(block=BLOCK)
    blocks = lab.new_path("blocks")
    blocks.write_bytes(noise(500 * BLOCK))
    image.debugfs(
        f"journal_open {checksums}",
        f"journal_write -b 60000 {blocks}",
        "journal_write -r 60000",
        f"journal_write -b 60001-60500 {blocks}",
        "journal_close",
        write=True,
    )
    assert replayed(lab, image) == 3
    revoke = transactions(image)[1][0]
    assert revoke.kind == REVOKE
    image.flip(revoke.offset)
    assert_refused(lab, image)


@pytest.mark.parametrize("writer", ["kernel v3", "kernel v1", "kernel plain"])
@pytest.mark.parametrize("clock", ["behind", "ahead"])
def test_a_former_volumes_log_is_not_taken_for_later_commits(lab, writer, clock):
    """Linux numbers every new log alike, and mke2fs need not clear the blocks."""
    _, features, options = WRITERS[writer]
    former, dirty = (
        left_dirty(lab, lab.image(16 * MIB, block=BLOCK, features=features), "kernel", options, n)
        for n in (20, 3)
    )
    log = transactions(dirty)
    # One more, or Linux itself could run on into the former log.
    kept = log_offsets(dirty).index(log[-1][-1].offset) + 2
    for headers in transactions(former) if clock == "ahead" else []:
        former.write(headers[-1].offset + 48, struct.pack(">Q", 2**33))
    for offset in log_offsets(dirty)[kept:]:
        dirty.write(offset, former.read(offset, BLOCK))
    assert len(transactions(dirty)) > len(log) + 10
    assert replayed(lab, dirty) == len(log)


def test_what_e2fsck_dropped_does_not_count_after_the_next_crash(lab):
    image = left_dirty(lab, lab.image(16 * MIB, block=BLOCK), count=20)
    image.flip(transactions(image)[2][0].offset)
    assert_refused(lab, image)
    assert run("e2fsck", "-fy", image, check=False).returncode in (0, 1)
    mount = lab.mount(left_dirty(lab, image, count=2))
    assert (mount.root / "file1").read_bytes() == noise(3000, 1)
    lab.verify(mount)


def test_little_of_a_huge_log_is_searched(lab):
    image = lab.image(4096 * MIB, mke2fs=["-J", "size=1024", "-E", "lazy_journal_init=1"])
    mount = lab.mount(left_dirty(lab, image), "ro")
    assert mount.counters()["replayed_transactions"] >= FILES
    assert mount.counters()["device_read_bytes"] < 16 * MIB
