"""gradhound report [CAPTURE...]"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from gradhound._capture.names import captures_in
from gradhound._cli.common import add_report_options, check_outputs, kinds_to_ignore, say
from gradhound._errors import GradhoundError
from gradhound._launch.folders import latest_run
from gradhound._report.text import show, width_of


def add_to(commands: Any) -> None:
    parser = commands.add_parser("report", help="report on an earlier run; needs no torch")
    parser.add_argument(
        "captures", metavar="CAPTURE", nargs="*", type=Path, help="files or folders (default: the latest run)"
    )
    add_report_options(parser)
    parser.set_defaults(command=report)


def report(options: argparse.Namespace) -> int:
    # Here, so that `run` can start its program without them.
    from gradhound._capture.reader import read_all
    from gradhound._capture.runs import of_latest_run
    from gradhound._cli.outputs import show_report, write_outputs
    from gradhound._diagnose.verdict import verdict_on
    from gradhound._report.peak_table import peak_table

    ignore = kinds_to_ignore(options)
    check_outputs(options)
    paths: list[Path] = []
    for path in options.captures or [latest_run()]:
        found = captures_in(path) if path.is_dir() else [path]
        if not found:
            raise GradhoundError(f"there is no capture in {path}")
        latest = of_latest_run(found)
        if len(latest) < len(found):
            say(f"{path} holds more than one run. This is the latest, from {latest[0].parent}")
        paths += latest
    processes, refusals = read_all(list(dict.fromkeys(paths)))
    if not processes:
        raise GradhoundError(refusals[0])
    verdict = verdict_on(processes, ignore, refusals)
    show_report(verdict, sys.stdout)
    show(peak_table(verdict, width_of(sys.stdout)), sys.stdout)
    write_outputs(verdict, options)
    return 0
