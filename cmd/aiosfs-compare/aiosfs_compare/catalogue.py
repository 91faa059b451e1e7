"""Every workload: its name, its job, and who runs it where."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from .crowded import SyncBesideBulk
from .databases import FillSync, OltpInsert, ReadRandom, SqliteCommits
from .everyday import Creates, GitClone, Rsync, StreamingWrite, Untar, UntarAndRead
from .existing import Build, CopyFile, Find, GitStatus, Grep, PythonImport
from .fio import MixedDirect, Read, SyncedWrite
from .job import Job
from .shell import KIB, MIB
from .systems import AIOSFS, EXT4, FAST_COMMIT, FUSE2FS, LANE, System
from .varmail import Varmail

BLOCK_DEVICES = ("fast", "disk")
DEVICES = (*BLOCK_DEVICES, "image")
PEERS = (EXT4, AIOSFS, FUSE2FS)
READ_PEERS = (EXT4, AIOSFS, LANE, FUSE2FS)
SYNC_PEERS = (EXT4, FAST_COMMIT, AIOSFS, FUSE2FS)
READ_ONLY_PEERS = tuple(replace(peer, options="ro") for peer in PEERS)
RING = System("aiosfs ring", "aiosfs", "transport=uring")
OVERLAP = System("aiosfs overlap", "aiosfs", "commit_mode=overlap")
DATA_JOURNAL_PEERS = (
    System("ext4 data=journal", "ext4", "data=journal"),
    System("aiosfs data=journal", "aiosfs", "data=journal"),
    System("aiosfs data=journal, overlap", "aiosfs", "data=journal,commit_mode=overlap"),
)
SIZES_KIB = (4, 8, 16, 32, 64, 128)
FEW_THREADS = (1, 2, 4, 8)
MANY_THREADS = (*FEW_THREADS, 16, 32)


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    title: str
    job: Job
    # The first that can run is the one that the others are measured against.
    systems: tuple[System, ...] = PEERS
    # Each aiosfs row adds one mechanism to the row before it.
    is_ablation: bool = False


# What runs without --full or --only, and on which scratch device.
SHORT_RUN = {
    "randread-4k": ("fast",),
    "randread-128k": ("fast",),
    "randread-4k-4t": ("fast",),
    "warmread": ("fast",),
    "seqread": ("disk",),
    "append-fsync-4k": BLOCK_DEVICES,
    "overwrite-fdatasync-4k": ("fast",),
    "seqwrite": ("disk", "image"),
    "untar": ("fast", "image"),
    "find": ("fast",),
    "creates": ("fast",),
}


def reads() -> Iterator[Workload]:
    for size in SIZES_KIB:
        title = f"Cold {size}K random read"
        yield Workload(f"randread-{size}k", "randread", title, Read(size * KIB), READ_PEERS)
    for threads in MANY_THREADS[1:]:
        title = f"Cold 4K random read, {threads} threads"
        systems = (EXT4, AIOSFS, RING, LANE, FUSE2FS)
        yield Workload(f"randread-4k-{threads}t", "randread", title, Read(threads=threads), systems)
    for name, title, job in (
        ("warmread", "Warm 4K random read", Read(is_warm=True)),
        ("reread", "4K random read, five passes from cold", Read(passes=5)),
        (
            "reread-large",
            "4K random read, two passes over 256 MiB",
            Read(passes=2, repeated_bytes=256 * MIB),
        ),
        ("seqread", "Cold sequential read", Read(128 * KIB, is_sequential=True)),
    ):
        yield Workload(name, "read", title, job, READ_PEERS)
    for engine, how in (("libaio", "libaio with O_DIRECT"), ("io_uring", "buffered io_uring")):
        for depth in (1, 32):
            title = f"Cold 4K random read, {how}, depth {depth}"
            yield Workload(f"{engine}-{depth}", "depth", title, Read(engine=engine, depth=depth))
    title = "4K random reads and writes, 70/30, libaio with O_DIRECT, depth 32"
    yield Workload("libaio-mixed-32", "depth", title, MixedDirect(depth=32))


def synced_writes(pattern: str, call: str) -> Iterator[Workload]:
    group = f"{pattern}-{call}"
    shapes = [(size, 1) for size in SIZES_KIB] + [(4, threads) for threads in MANY_THREADS[1:]]
    for size, threads in shapes:
        name, title = f"{group}-{size}k", f"{size}K {pattern} + {call}"
        if threads > 1:
            name, title = f"{name}-{threads}t", f"{title}, {threads} threads"
        job = SyncedWrite(call, size * KIB, threads, appends=pattern == "append")
        systems = (EXT4, FAST_COMMIT, AIOSFS, OVERLAP, FUSE2FS) if job.appends else SYNC_PEERS
        yield Workload(name, group, title, job, systems)


def data_journal() -> Iterator[Workload]:
    for name, title, job in (
        ("append-fsync-4k", "4K append + fsync", SyncedWrite()),
        ("append-fsync-4k-8t", "4K append + fsync, 8 threads", SyncedWrite(threads=8)),
        ("overwrite-fsync-4k", "4K overwrite + fsync", SyncedWrite(appends=False)),
        ("varmail", "Varmail", Varmail(1)),
        ("seqwrite", "Sequential write + fsync", StreamingWrite()),
    ):
        full_title = f"{title}, data=journal"
        yield Workload(f"journal-{name}", "data-journal", full_title, job, DATA_JOURNAL_PEERS)


def applications() -> Iterator[Workload]:
    for group, title, make_job, systems in (
        ("readrandom", "RocksDB readrandom", ReadRandom, READ_PEERS),
        ("fillsync", "RocksDB fillsync", FillSync, SYNC_PEERS),
        ("varmail", "Varmail", Varmail, SYNC_PEERS),
        ("oltp-insert", "MariaDB oltp_insert", OltpInsert, SYNC_PEERS),
    ):
        for threads in FEW_THREADS:
            full_title = f"{title}, {threads} thread{'s' * (threads > 1)}"
            yield Workload(f"{group}-{threads}t", group, full_title, make_job(threads), systems)


def everyday() -> Iterator[Workload]:
    yield Workload("seqwrite", "everyday", "Sequential write + fsync", StreamingWrite())
    yield Workload("untar", "everyday", "Untar", Untar())
    yield Workload("untar-read", "everyday", "Untar, and read it back", UntarAndRead())
    yield Workload("git-clone", "everyday", "git clone", GitClone())
    yield Workload("rsync", "everyday", "rsync -a", Rsync())
    yield Workload("creates", "everyday", "Creates in one folder", Creates())
    yield Workload("sqlite", "everyday", "SQLite commits", SqliteCommits(), SYNC_PEERS)
    yield Workload("cp", "everyday", "cp of a large file within the mount", CopyFile())
    yield Workload("find", "search", "find, warm", Find())
    yield Workload("find-cold", "search", "find, cold", Find(is_warm=False))
    yield Workload("grep", "search", "grep -r, warm", Grep())
    yield Workload("grep-ro", "search", "grep -r, warm, read-only", Grep(), READ_ONLY_PEERS)
    yield Workload("grep-cold", "search", "grep -r, cold", Grep(is_warm=False))
    yield Workload("git-status", "develop", "git status", GitStatus())
    yield Workload("import", "develop", "Python's import of large packages", PythonImport())
    yield Workload("build", "develop", "Building a project", Build(), (EXT4, AIOSFS))


def one_by_one(*mechanisms: tuple[str, str]) -> tuple[System, ...]:
    """Each mechanism is a label, and the option that switches it off."""

    def without(switched_off: tuple[tuple[str, str], ...]) -> str:
        """Of two values for one option, the earlier mechanism's counts."""
        options = {switch.partition("=")[0]: switch for _, switch in reversed(switched_off)}
        return ",".join(options.values())

    steps = [EXT4, System("aiosfs, all off", "aiosfs", without(mechanisms))]
    for count, (label, switch) in enumerate(mechanisms, 1):
        evidence = {"backend=sync": "backend", "fixedbufs=off": "fixed_buffers"}.get(switch, "")
        steps.append(System(f"+ {label}", "aiosfs", without(mechanisms[count:]), evidence=evidence))
    return tuple(steps)


def studies() -> Iterator[Workload]:
    block_layer = [("LBIO", "backend=sync"), ("polling", "poll=off")]
    read_steps = one_by_one(
        *block_layer,
        ("preload", "preload=off"),
        ("page pool", "pool=off"),
        ("lazy insertion", "lazy_insert=off"),
        ("fixed buffers", "fixedbufs=off"),
    )
    all_off, *later_steps = (replace(step, takes_lane=True) for step in read_steps[1:])
    lane_steps = (EXT4, replace(all_off, label="fast lane, all off"), *later_steps)
    read_steps += (replace(LANE, label="+ fast lane"),)
    sync_steps = one_by_one(
        *block_layer,
        ("overlapped commit", "commit_mode=serial"),
        ("one-write commit", "commit_mode=overlap"),
    )
    modes = ("off", "hybrid", "iopoll", "sqpoll")
    polling = (EXT4, *(System(f"aiosfs poll={mode}", "aiosfs", f"poll={mode}") for mode in modes))
    for name, title, job, steps in (
        ("read-4k", "cold 4K random read", Read(), read_steps),
        ("read-128k", "cold 128K random read", Read(128 * KIB), read_steps),
        ("lane-4k", "cold 4K random read on the fast lane", Read(), lane_steps),
        ("lane-128k", "cold 128K random read on the fast lane", Read(128 * KIB), lane_steps),
        ("fsync", "4K append + fsync", SyncedWrite(), sync_steps),
    ):
        yield Workload(f"ablation-{name}", "ablation", f"Ablation: {title}", job, steps, True)
    yield Workload("poll-read", "poll", "Polling: cold 4K random read", Read(), polling)
    yield Workload("poll-fsync", "poll", "Polling: 4K append + fsync", SyncedWrite(), polling)


WORKLOADS = [
    *reads(),
    *(
        workload
        for pattern in ("append", "overwrite")
        for call in ("fsync", "fdatasync")
        for workload in synced_writes(pattern, call)
    ),
    Workload(
        "fsync-beside-bulk",
        "append-fsync",
        "4K append + fsync beside a bulk writer",
        SyncBesideBulk(),
        (EXT4, FAST_COMMIT, AIOSFS),
    ),
    *data_journal(),
    *applications(),
    *everyday(),
    *studies(),
]
