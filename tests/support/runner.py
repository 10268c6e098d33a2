"""Runs programs, watched or not: quickly in a forked process, or through the real command line."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

from gradhound._capture.names import captures_in
from gradhound._capture.reader import read_all
from gradhound._capture.records import Exit
from gradhound._diagnose.verdict import Verdict, verdict_on
from gradhound._report import terminal, text
from gradhound._report.json_report import as_json

HERE = Path(__file__).parent
PREAMBLE = """\
import torch, torch.nn.functional as F; from torch import nn; torch.set_num_threads(1); torch.manual_seed(0)
"""
# The zygote's own frames must look like no one's code, as the interpreter's start-up does.
_BOOT = f"""
import sys
def load(path):
    space = {{}}
    exec(compile(open(path).read(), "<zygote>", "exec"), space)
    return space
serve = load({str(HERE / "forking.py")!r})["serve"]
for name in sys.argv[2:]:
    __import__(name)
serve(load(sys.argv[1])["run_job"], load({str(HERE / "default_device.py")!r})["use_default_device"])
"""


@dataclass
class Result:
    status: int
    stdout: str
    stderr: str
    folder: Path
    report: dict | None = None
    text: str = ""
    verdict: Verdict | None = None

    @property
    def findings(self):
        return self.report["findings"]

    @property
    def alarms(self):
        return [finding for finding in self.findings if finding["severity"] != "note"]

    def source(self, place):
        """The source line that a cause or related entry points to."""
        return (self.folder / place["file"]).read_text().splitlines()[place["line"] - 1].strip()


def write_program(folder, source, name="train.py"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(PREAMBLE + textwrap.dedent(source))
    return folder


class Forker:
    """Has forking.py run jobs through the `run_job` in `job_file`."""

    def __init__(self, job_file, *imported_once):
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, job_file, *imported_once],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},  # the usual check spoils CUDA for a fork
        )

    def status_of(self, job):
        print(json.dumps(job, default=str), file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())

    def close(self):
        self._process.stdin.close()
        self._process.wait()
        self._process.stdout.close()


class Zygote(Forker):
    def __init__(self, *imported_once):
        super().__init__(HERE / "zygote.py", *imported_once)
        self._jobs = 0

    def run(self, folder, *arguments, watched=True, script="train.py", **options):
        self._jobs += 1
        captures = folder / f"captures-{self._jobs}"
        if watched:
            captures.mkdir()
        job = {"folder": str(folder), "command": [script, *map(str, arguments)], "options": options}
        status = self.status_of({**job, "captures": watched and captures})
        result = Result(status, (folder / "stdout.txt").read_text(), (folder / "stderr.txt").read_text(), folder)
        if watched:
            processes, refusals = read_all(captures_in(captures))
            for evidence in processes:
                evidence.add(Exit("", status))
            result.verdict = verdict = verdict_on(processes, unreadable=refusals)
            result.report, result.text = json.loads(as_json(verdict)), text.plain(terminal.report(verdict, 110))
        return result


def python(folder, *arguments, env=None, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )
    return Result(done.returncode, done.stdout, done.stderr, folder)


def gradhound(folder, command, *arguments, **options):
    """With `--json`, where the command has it, so that the result carries the report."""
    report = folder / "report.json"
    report.unlink(missing_ok=True)
    extra = ["--json", report] if command in ("run", "report") else []
    result = python(folder, "-m", "gradhound", command, *extra, *arguments, **options)
    result.report = json.loads(report.read_text()) if report.exists() else None
    return result
