"""A progress bar on a terminal; elsewhere, a line for each workload."""

import shutil
import sys
import time

BAR_WIDTH = 24


class Progress:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.done = 0
        self.began = time.monotonic()
        self.subject = ""

    def step(self, what: str) -> None:
        """Call it as a step begins."""
        share = self.done / self.steps
        filled = round(share * BAR_WIDTH)
        line = f"[{'#' * filled}{'.' * (BAR_WIDTH - filled)}] {share:4.0%}"
        if self.done >= 8:
            minutes, seconds = divmod(round((time.monotonic() - self.began) * (1 / share - 1)), 60)
            line += f" {minutes}:{seconds:02} left"
        subject = what.partition(":")[0]
        if sys.stderr.isatty():
            line = f"{line}  {what}"[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)
        elif subject != self.subject:
            print(f"{line}  {subject}", file=sys.stderr, flush=True)
        self.subject = subject
        self.done += 1

    def skip(self, steps: int) -> None:
        self.steps -= steps

    def clear(self) -> None:
        if sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
