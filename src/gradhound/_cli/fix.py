"""gradhound fix [--write] [--steps N] PROGRAM [ARGS...]"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

from gradhound._cli.common import point_out_misplaced
from gradhound._cli.run import step_count
from gradhound._config import ignored_kinds
from gradhound._errors import GradhoundError


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "fix",
        help="patch a program, and prove the patch by running it",
        usage="gradhound fix [--write] [--steps N] [--yes] PROGRAM [ARGS...]",
        description="Runs PROGRAM several times, and prints the edits that cure a finding and keep its gradients. "
        "Exits 0 if they leave no error or warning, and 1 if they do.",
        allow_abbrev=False,
    )
    parser.add_argument("--write", action="store_true", help="also apply the patch")
    parser.add_argument(
        "--steps", metavar="N", type=step_count, help="stop each run after N steps (default: 50, or more if quick)"
    )
    parser.add_argument("--yes", action="store_true", help="do not ask first at a terminal")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(command=fix)


def fix(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        raise GradhoundError("say what to fix, as in: gradhound fix train.py")
    point_out_misplaced(program, ("--write",))
    from gradhound._fix import command  # slow to import

    has_terminal = all(stream is not None and stream.isatty() for stream in (sys.stdin, sys.stderr))
    return command.fix(
        program,
        write=options.write,
        steps=options.steps,
        ask=has_terminal and not options.yes,
        ignore=ignored_kinds(Path.cwd()),
    )
