"""Files whose every word says where it is from, and the fast lane's protocol, spoken by hand."""

import array
import fcntl
import json
import mmap
import os
import random
import socket
import struct
import time

BLOCK = 4096
GET_TOKEN, JOIN, STATS_JSON = 0x8020A5B0, 0xC020A5B1, 0xBFFFA5A1
IDLE, ASKED, TAKEN, DELIVERED, DECLINED, BAD_TOKEN, CLOSED = range(7)
IS_WATCHED_AT, WANTS_WATCHING_AT, REQUEST_AT, DATA_AT = 8, 12, 16, 4096
MAX_BYTES = 128 << 10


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


def get_token(fd):
    """Return its number and secret."""
    return struct.unpack("4Q", fcntl.ioctl(fd, GET_TOKEN, bytes(32)))[1:3]


def invite(fd, version=1):
    """Return a socket in which a lane's memory is waiting."""
    name = random.SystemRandom().getrandbits(64)
    mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        mailbox.bind(f"\0aiosfs-lane-{name:016x}")
        fcntl.ioctl(fd, JOIN, struct.pack("4Q", version, name, 0, 0))
    except OSError:
        mailbox.close()
        raise
    return mailbox


class Lane:
    def __init__(self, fd):
        with invite(fd) as mailbox:
            _, (memory_fd,), _, _ = socket.recv_fds(mailbox, 1, 1)
        self.file = os.fdopen(memory_fd, "r+b", buffering=0)
        self.memory = mmap.mmap(memory_fd, 0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.memory.close()
        self.file.close()

    def post(self, number, secret, offset, length):
        struct.pack_into("4Q", self.memory, REQUEST_AT, number, secret, offset, length)
        self.memory[0] = ASKED

    def ask(self, *request):
        self.post(*request)
        deadline = time.monotonic() + 30
        while self.memory[0] in (ASKED, TAKEN):
            assert time.monotonic() < deadline, "no answer"
            os.sched_yield()
        return self.memory[0]

    def data(self, length=MAX_BYTES):
        return self.memory[DATA_AT : DATA_AT + length]
