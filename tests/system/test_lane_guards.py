"""The fast lane gives a client nothing that its descriptors do not, whatever it sends."""

import errno
import os
import random
import struct
from contextlib import ExitStack

import pytest

from harness import lane
from harness.calls import as_user, fails_with, opened
from harness.host import MIB, NOBODY, wait_until
from harness.lane import BLOCK, Lane, contents

SIZE = 2 * MIB
OURS, SECRET = 1, 0x5EC2E7
LANES_OF_USER = 64


@pytest.fixture
def mount(lab):
    mount = lab.mount(lab.image(garbage=True), "kernel,lane=busy,workers=2")
    (mount.root / "ours").write_bytes(contents(OURS, 0, SIZE))
    (mount.root / "secret").write_bytes(contents(SECRET, 0, SIZE))
    mount.remount()
    yield mount
    mount.unmount()


@pytest.fixture
def fd(mount):
    with opened(mount.root / "ours", os.O_RDONLY) as fd:
        yield fd


def test_only_a_descriptor_that_can_read_gets_a_token(mount):
    for name, flags, code in (
        ("ours", os.O_WRONLY, errno.EBADF),
        ("ours", os.O_ACCMODE, errno.EBADF),
        ("ours", os.O_PATH, errno.EBADF),
        (".", os.O_RDONLY, errno.ENOTTY),
    ):
        with opened(mount.root / name, flags) as fd, fails_with(code):
            lane.get_token(fd)


def test_a_pass_is_for_one_file_until_that_is_closed(mount, fd):
    with Lane(fd) as own:
        number, secret = lane.get_token(fd)
        assert own.ask(number, secret, 24, BLOCK) == lane.DELIVERED
        assert own.data() == contents(OURS, 24, BLOCK).ljust(lane.MAX_BYTES, b"\0")
        with opened(mount.root / "secret", os.O_RDONLY) as other:
            theirs = lane.get_token(other)
            for guess in ((theirs[0], secret), (theirs[0], 0), (2**64 - 1, secret)):
                assert own.ask(*guess, 0, BLOCK) == lane.BAD_TOKEN
        wait_until(lambda: own.ask(*theirs, SIZE, 1) == lane.BAD_TOKEN, "the release")
        with opened(mount.root / "secret", os.O_RDONLY) as other:
            assert lane.get_token(other)[0] == theirs[0]
            assert own.ask(*theirs, 0, BLOCK) == lane.BAD_TOKEN


def test_requests_out_of_range_are_declined(fd):
    with Lane(fd) as own:
        for offset, length in (
            *((0, 0), (0, lane.MAX_BYTES + 1), (0, 2**64 - 1), (SIZE - 1, 2)),
            *((2**63 - 1, 9), (2**64 - 1, 9), (2**44, 9)),
        ):
            assert own.ask(*lane.get_token(fd), offset, length) == lane.DECLINED


def test_a_lanes_memory_cannot_be_taken_from_under_the_daemon(fd):
    with Lane(fd) as own, fails_with(errno.EPERM):
        own.file.truncate(0)
    with fails_with(errno.EOPNOTSUPP):
        lane.invite(fd, version=2)


def test_a_user_gets_only_so_many_lanes(mount, fd):
    with ExitStack() as unread:
        with as_user(NOBODY):
            for _ in range(LANES_OF_USER):
                unread.enter_context(lane.invite(fd))
            with fails_with(errno.EDQUOT):
                lane.invite(fd)
        with Lane(fd) as own:
            assert own.ask(*lane.get_token(fd), 0, 8) == lane.DELIVERED
            wait_until(lambda: own.memory[0] == lane.CLOSED, "an idle lane to close")
        with as_user(NOBODY), fails_with(errno.EDQUOT):
            lane.invite(fd)

    def is_admitted():
        try:
            with as_user(NOBODY), lane.invite(fd):
                return True
        except OSError:
            return False

    wait_until(is_admitted, "the lanes to close")


def test_fuzzing_a_lane(mount, fd):
    """AIOSFS_LANE_FUZZ=N makes it N times as long."""
    dice = random.Random(7)
    edges = [0, 1, 8, BLOCK, lane.MAX_BYTES, SIZE - 8, SIZE, 2**31, 2**32, 2**63 - 1, 2**64 - 1]
    with ExitStack() as stack:
        other = stack.enter_context(opened(mount.root / "secret", os.O_RDONLY))
        neighbour, theirs = stack.enter_context(Lane(other)), lane.get_token(other)
        lanes = [stack.enter_context(Lane(fd)) for _ in range(6)]
        ours = lane.get_token(fd)
        for turn in range(40_000 * int(os.environ.get("AIOSFS_LANE_FUZZ", 1))):
            own = dice.choice(lanes)
            # Without waiting, so that these land in the middle of earlier requests.
            if turn % 3 == 0:
                own.post(*ours, dice.randrange(SIZE), dice.randrange(lane.MAX_BYTES + 9))
            elif turn % 3 == 1:
                value = dice.choice([*edges, theirs[0], dice.getrandbits(64)])
                struct.pack_into("Q", own.memory, 8 * dice.randrange(6), value)
            else:
                own.memory[dice.randrange(48)] = dice.choice([1, dice.randrange(256)])
            if turn % 50 == 0:
                assert neighbour.ask(*theirs, turn % MIB, BLOCK) == lane.DELIVERED
                assert neighbour.data(BLOCK) == contents(SECRET, turn % MIB, BLOCK)
                seen = own.data()
                assert SECRET.to_bytes(4, "little") not in seen
                assert b"\xa5" * 8 not in seen
    counters = mount.counters()
    assert min(counters["lane_reads"], counters["lane_declined"]) > 20
