"""Runs a script in the QEMU guest of tools/nvme-vm."""

import json

from harness.host import BUILD, PROJECT, SCRIPTS, run, sanitizer_environment

NVME_VM = PROJECT / "tools/nvme-vm"
TIMEOUT_S = 400
SMALL_FILE_BYTES = 4096


class Guest:
    """The script may use scripts/guest.sh. It leaves its findings in files in its folder."""

    def __init__(self, lab):
        self.folder = lab.new_folder("guest")
        self.folder.chmod(0o1777)

    def run(self, image, script, *, parallel=False, **machine):
        """A list among the options of `machine` gives that option once for each item.

        The guest's CPUs take turns, which costs far less on a busy host. A test of a race between
        them needs `parallel`, and then must not switch tracing on: QEMU can crash a kernel that
        patches its own code.
        """
        flags = [] if parallel else ["--take-turns"]
        for key, values in machine.items():
            for value in values if isinstance(values, list) else [values]:
                flags += [f"--{key.replace('_', '-')}", *([] if value is True else [value])]
        environment = {"BUILD": BUILD, "PROJECT": PROJECT, **sanitizer_environment(self.folder)}
        result = run(
            *(NVME_VM, "--timeout", TIMEOUT_S, *flags),
            *(image, self.folder, "env", *(f"{key}={value}" for key, value in environment.items())),
            *("bash", "-c", f'source "$0"\n{script}', SCRIPTS / "guest.sh"),
            cwd=self.folder,
            check=False,
            timeout=TIMEOUT_S + 60,
        )
        reports = "".join(path.read_text() for path in self.folder.glob("report.*"))
        assert not reports, reports
        assert result.returncode == 0, (
            f"the guest exited with {result.returncode}\n{result.stdout}{result.stderr}"
            f"{self.findings()}"
        )

    def findings(self):
        """How far the script got, and after a timeout where every task stood."""
        files = [path for path in sorted(self.folder.iterdir()) if path.is_file()]
        return "".join(
            f"\n== {path.name}\n{self.text(path.name)}"
            for path in files
            if path.name in ("console.log", "monitor.out") or path.stat().st_size < SMALL_FILE_BYTES
        )

    def text(self, name):
        path = self.folder / name
        return path.read_text(errors="replace") if path.exists() else f"({name} is missing)"

    def json(self, name):
        return json.loads(self.text(name))
