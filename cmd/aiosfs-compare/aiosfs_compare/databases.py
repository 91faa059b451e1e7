"""The jobs that run a database."""

import os
import pwd
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from .job import Job, Outcome, Setting, histogram_percentile, percentiles_us
from .shell import CompareError, UnavailableError, run, started

VALUE_BYTES = 1000


def number_after(pattern: str, text: str) -> float:
    found = re.search(pattern, text)
    if not found:
        raise CompareError(f"cannot find {pattern!r} in the program's report")
    return float(found[1])


class RocksDbJob(Job):
    programs: ClassVar = {"db_bench": "rocksdb-tools"}

    def db_bench(self, setting: Setting, *options: str) -> str:
        return run(
            *setting.launcher,
            *("db_bench", f"--db={setting.root}/rocksdb", f"--value_size={VALUE_BYTES}"),
            *("--compression_type=none", "--histogram", *options),
        )

    def outcome(self, report: str, least_read_bytes: int = 0, threads: int = 0) -> Outcome:
        count = number_after(r"Count: (\d+)", report)
        return Outcome(
            count,
            count / number_after(r"micros/op (\d+) ops/sec", report),
            number_after(r"P50: ([\d.]+)", report),
            number_after(r"P99: ([\d.]+)", report),
            least_read_bytes=least_read_bytes,
            least_writes=int(count) // threads if threads else 0,
        )


@dataclass(frozen=True)
class ReadRandom(RocksDbJob):
    """A fixed number of reads, since a faster run would otherwise warm its cache further."""

    threads: int

    @property
    def dataset(self) -> str:
        return "a RocksDB database"

    def keys(self, setting: Setting) -> int:
        return setting.data_bytes // 2 // VALUE_BYTES

    def populate(self, setting: Setting) -> None:
        options = (f"--num={self.keys(setting)}", "--disable_wal", "--write_buffer_size=16777216")
        self.db_bench(setting, "--benchmarks=fillseq,flush,waitforcompaction", *options)

    def run(self, setting: Setting) -> Outcome:
        reads = self.keys(setting) // 32
        report = self.db_bench(
            setting,
            *("--benchmarks=readrandom", "--use_existing_db", "--readonly"),
            *(f"--num={self.keys(setting)}", f"--reads={reads // self.threads}"),
            f"--threads={self.threads}",
        )
        return self.outcome(report, least_read_bytes=reads * VALUE_BYTES)


@dataclass(frozen=True)
class FillSync(RocksDbJob):
    threads: int

    def run(self, setting: Setting) -> Outcome:
        report = self.db_bench(
            setting,
            *("--benchmarks=fillsync", f"--threads={self.threads}", "--value_size=100"),
            f"--duration={max(1, round(setting.seconds))}",
        )
        return self.outcome(report, threads=self.threads)


@dataclass(frozen=True)
class OltpInsert(Job):
    """A MariaDB of its own, with no network, that syncs its log at every commit."""

    threads: int
    programs: ClassVar = {
        "sysbench": "sysbench",
        "mariadbd": "mariadb-server-core",
        "mariadb-install-db": "mariadb-server-core",
    }

    def server_options(self, data: Path) -> list[str]:
        user = ["--user=root"] if os.geteuid() == 0 else []
        return ["--no-defaults", f"--datadir={data}", "--innodb-log-file-size=24M", *user]

    def populate(self, setting: Setting) -> None:
        template = setting.stock / "mariadb"
        if not template.exists():
            run("mariadb-install-db", *self.server_options(template), "--skip-name-resolve")
        shutil.copytree(template, setting.root / "mariadb")

    def run(self, setting: Setting) -> Outcome:
        socket = setting.stock / "socket"
        socket.unlink(missing_ok=True)
        server_command = [
            *("mariadbd", *self.server_options(setting.root / "mariadb"), f"--socket={socket}"),
            *("--skip-networking", "--innodb-flush-log-at-trx-commit=1"),
        ]
        sysbench = [
            *("sysbench", "oltp_insert", f"--mysql-socket={socket}", "--mysql-db=test"),
            *(f"--mysql-user={pwd.getpwuid(os.geteuid()).pw_name}", "--table-size=1000"),
            *(f"--threads={self.threads}", f"--time={max(1, round(setting.seconds))}"),
        ]
        with started(*server_command) as server:
            server.wait_until(lambda: "ready for connections" in server.output())
            run(*sysbench, "prepare")
            report = run(*sysbench, "--histogram", "run")
            server.child.terminate()
            server.finish()
        rows = re.findall(r"^ *([\d.]+) \|\** *(\d+)$", report, re.MULTILINE)
        buckets = [(float(milliseconds) * 1000, int(count)) for milliseconds, count in rows]
        count = number_after(r"transactions: +(\d+)", report)
        return Outcome(
            count,
            number_after(r"total time: +([\d.]+)s", report),
            histogram_percentile(buckets, 0.5),
            histogram_percentile(buckets, 0.99),
            least_writes=int(count) // self.threads,
        )


class SqliteCommits(Job):
    """One row a transaction, in WAL mode, with a sync at every commit."""

    def run(self, setting: Setting) -> Outcome:
        try:
            import sqlite3
        except ImportError as error:
            raise UnavailableError("this Python lacks sqlite3") from error
        latencies = []
        database = sqlite3.connect(setting.root / "rows.db", isolation_level=None)
        try:
            database.executescript(
                "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE rows(value)"
            )
            began = now = time.perf_counter_ns()
            while now - began < setting.seconds * 1e9:
                database.execute("INSERT INTO rows VALUES(randomblob(100))")
                before, now = now, time.perf_counter_ns()
                latencies.append(now - before)
        except sqlite3.Error as error:
            raise CompareError(f"sqlite failed: {error}") from error
        finally:
            database.close()
        count = len(latencies)
        return Outcome(count, (now - began) / 1e9, *percentiles_us(latencies), least_writes=count)
