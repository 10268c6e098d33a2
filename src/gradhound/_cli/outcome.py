"""What `run` tells of a program, while it runs and when it has ended."""

from __future__ import annotations

import argparse
import contextlib
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

from gradhound._capture.codec import encode
from gradhound._capture.names import captures_in
from gradhound._capture.reader import read_all, suspect_lines
from gradhound._capture.records import Exit, Kill, Record
from gradhound._capture.runs import of_launch
from gradhound._capture.settings import Settings
from gradhound._capture.writer import append
from gradhound._cli.common import say
from gradhound._cli.outputs import show_report, write_outputs
from gradhound._cli.outputs import status_for as status_for
from gradhound._diagnose.verdict import Verdict, verdict_on
from gradhound._errors import GradhoundError
from gradhound._launch import folders
from gradhound._launch.kills import KillWatch as KillWatch
from gradhound._report.notices import Notices

_NO_TORCH = "the program never imported torch"
_NO_HOOK = (
    ", or it started Python in a way that drops gradhound's hook: in a container, with a cleared environment, with "
    "python -S, or with a PYTHONPATH of its own where gradhound is not installed. If so, put `gradhound run` there"
)


def notifier(settings: Settings, ignore: set[str], kills: KillWatch) -> Callable[[], None]:
    folder, notices, started = Path(settings.captures), Notices(), time.monotonic()
    diagnosed: set[bytes] = set()
    diagnosed_at = 0.0

    def poll() -> None:
        nonlocal diagnosed, diagnosed_at
        kills.read()
        suspects, elapsed = suspect_lines(paths := captures_in(folder)), time.monotonic() - started
        # Further steps alone can make a known growth large enough for an alarm, but only slowly.
        if suspects and (suspects != diagnosed or elapsed > 2 * diagnosed_at):
            diagnosed, diagnosed_at = suspects, elapsed
            notices.tell(verdict_on(read_all(of_launch(paths, settings.launch))[0], ignore))

    return poll


def tell(
    options: argparse.Namespace, settings: Settings, status: int, ignore: set[str], kill: Kill | None, is_launched: bool
) -> Verdict | None:
    folder, spare = Path(settings.captures), Path(settings.spare)
    if spare.is_dir():
        say(f"{folder} was deleted during the run, so the captures are in {spare}")
        folder = spare
    verdict = _conclude(folder, settings.launch, [Exit("", status), *filter(None, [kill])], ignore)
    try:
        if verdict is None:
            why = _NO_TORCH + _NO_HOOK * is_launched
            say(f"nothing was watched: {why}")
            write_outputs(Verdict(not_watched=(f"everything: {why}",), command=settings.command), options)
        else:
            show_report(verdict, sys.stderr)
            write_outputs(verdict, options)
    except GradhoundError as error:
        again = ["gradhound", "report", str(folder), *["--json", "FILE"] * bool(options.json)]
        again += ["--html", "FILE"] * bool(options.html) + ["--no-source"] * options.no_source
        say(f"{error}. The evidence is safe: {shlex.join(again)}" if verdict else str(error))
    return verdict


def _conclude(folder: Path, launch: str, last: list[Record], ignore: set[str]) -> Verdict | None:
    paths = of_launch(captures_in(folder), launch)
    if not paths:
        if folder.parent.name == folders.DEFAULT_PARENT.name:
            with contextlib.suppress(OSError):
                folder.rmdir()
        return None
    processes, refusals = read_all(paths)
    for evidence in processes:
        for record in last:
            evidence.add(record)
    for path in paths:
        with contextlib.suppress(OSError):  # a full disk
            append(str(path), b"\n" + b"".join(map(encode, last)))
    return verdict_on(processes, ignore, refusals)
