"""Files whose every word says where it is from, and what the fast lane's clients ask a mount."""

import array
import fcntl
import json
import os
import random
import struct
from pathlib import Path

BLOCK = 4096
FILE_BYTES = 8 << 20
GET_TICKET, STATS_JSON = 0x8018A5B4, 0xBFFFA5A1


def contents(tag, offset, length):
    """Each 8-byte word has its offset, and then the file's tag."""
    first = offset // 8 * 8
    words = array.array("Q", range(tag << 32 | first, (tag << 32) + offset + length + 7, 8))
    return words.tobytes()[offset - first :][:length]


def scattered(count, size, seed=0, step=8 * BLOCK):
    """Offsets that are too far apart to look like a stream, and never 0."""
    return random.Random(seed).sample(range(step, size - step, step), count)


def counters(fd):
    text = bytearray(16383)
    fcntl.ioctl(fd, STATS_JSON, text)
    return json.loads(text.partition(b"\0")[0])["counters"]


def locks_on(source):
    status = os.stat(source)
    name = f" {os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino} "
    return [line for line in Path("/proc/locks").read_text().splitlines() if name in line]


def is_leased(image):
    return any("LEASE" in line for line in locks_on(image))


def get_ticket(fd):
    """Return the id of the segment with the maps."""
    return struct.unpack("iI2Q", fcntl.ioctl(fd, GET_TICKET, bytes(24)))[0]
