"""crash_load.py FOLDER LEDGER SEED

Loads FOLDER until it stops answering. Each promise that fsync made is then a line in LEDGER:
a name, a length, and the seed of those bytes. Unsynced work runs alongside, because a load that
only ever fsyncs would stay consistent without any journal.
"""

import itertools
import os
import random
import shutil
import sys
import threading
from pathlib import Path

LOG_BYTES = 4 << 20


def promise(path, length, seed):
    os.write(ledger, f"{path.relative_to(root)} {length} {seed}\n".encode())


def fsync_folder(folder):
    fd = os.open(folder, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)


def publish_files(folder, dice):
    for number in itertools.count():
        length, seed = dice.choice([10, 4096, 5000, 70_000]), dice.getrandbits(32)
        with open(folder / "draft", "wb", buffering=0) as file:
            file.write(random.Random(seed).randbytes(length))
            os.fsync(file.fileno())
        os.rename(folder / "draft", folder / str(number))
        fsync_folder(folder)
        promise(folder / str(number), length, seed)


def append_to_logs(folder, dice):
    for number in itertools.count():
        seed = dice.getrandbits(32)
        data = random.Random(seed).randbytes(LOG_BYTES)
        with open(folder / str(number), "ab", buffering=0) as file:
            fsync_folder(folder)
            length = 0
            while length < LOG_BYTES:
                length += file.write(data[length : length + dice.randrange(1, 9000)])
                dice.choice([os.fsync, os.fdatasync])(file.fileno())
                promise(folder / str(number), length, seed)


def churn(folder, dice):
    """Write only 0x77, so that any other byte but zero in these files is stale data."""
    for number in itertools.count():
        batch = folder / str(number % 3)
        if batch.exists():
            shutil.rmtree(batch)
        batch.mkdir()
        with open(batch / "held", "wb", buffering=0) as held:
            os.unlink(batch / "held")
            held.write(b"\x77" * 100_000)
            for index in range(30):
                path = batch / f"{index:0100}"
                path.write_bytes(b"\x77" * dice.choice([100, 3000, 20_000, 400_000]))
                if index % 3 == 0:
                    os.truncate(path, dice.randrange(30_000))
                if index % 4 == 0:
                    os.setxattr(path, "user.note", b"x" * 500)
                if index % 5 == 0:
                    os.rename(path, folder / f"kept{dice.randrange(10)}")


if __name__ == "__main__":
    root = Path(sys.argv[1])
    ledger = os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND)
    jobs = (publish_files, append_to_logs, churn)
    for job in jobs:
        (root / job.__name__).mkdir(parents=True)
    fsync_folder(root)
    fsync_folder(root.parent)
    for job in jobs:
        dice = random.Random(job.__name__ + sys.argv[3])
        threading.Thread(target=job, args=(root / job.__name__, dice)).start()
