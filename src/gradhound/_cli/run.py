"""gradhound run [OPTIONS] PROGRAM [ARGS...]"""

from __future__ import annotations

import argparse
import functools
import os
import tempfile
from pathlib import Path
from typing import Any

from gradhound._capture.names import captures_in
from gradhound._capture.settings import Settings
from gradhound._cli.common import (
    add_failing_options,
    add_report_options,
    check_outputs,
    kinds_to_ignore,
    point_out_misplaced,
    say,
    size,
)
from gradhound._config import config_for
from gradhound._host_memory import kill_counts
from gradhound._launch import folders, signals
from gradhound._launch.program import command_for, python
from gradhound._launch.supervisor import supervise

NOT_WATCHED = 3
_TAKE_A_VALUE = {
    "run": ("--json", "--html", "--ignore", "-o", "--steps", "--memory-limit", "--fail-on", "--max-peak"),
    "fix": ("--steps",),
    "fit": ("--budget", "--steps", "--json"),
    "estimate": ("--device", "--budget", "--steps", "--json", "--html"),
}


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "run",
        help="run a program and report on it",
        usage="gradhound run [OPTIONS] PROGRAM [ARGS...]",
        description="PROGRAM is a script, -m MODULE, or a launcher such as torchrun. All that follows it is its own.",
        allow_abbrev=False,
    )
    add_report_options(parser)
    parser.add_argument("-o", metavar="FOLDER", dest="folder", type=Path, help="where the captures go")
    parser.add_argument("--steps", metavar="N", type=step_count, help="stop once any loop has made N steps")
    parser.add_argument(
        "--deep",
        action="store_true",
        help="trace every step: slower, but finds a late error's line and a CPU's exact peak",
    )
    parser.add_argument("--numerics", action="store_true", help="also read values: NaNs, zero gradients, lost updates")
    parser.add_argument("--memory-limit", metavar="SIZE", type=size, help="run out of memory past SIZE of tensors")
    add_failing_options(parser)
    parser.add_argument("--require-watch", action="store_true", help="exit 3 if it was not watched to its end")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(command=run)


def mark_program(arguments: list[str]) -> list[str]:
    """Puts `--` before `-m MODULE`, which argparse would take for an option of ours."""
    if not arguments or arguments[0] not in _TAKE_A_VALUE:
        return arguments
    index = 1
    while index < len(arguments) and arguments[index].startswith("-"):
        if arguments[index] == "--":
            break
        if arguments[index] == "-m":
            return [*arguments[:index], "--", *arguments[index:]]
        index += 2 if arguments[index] in _TAKE_A_VALUE[arguments[0]] else 1
    return arguments


def step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def run(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    ignore = kinds_to_ignore(options)
    check_outputs(options)
    command = command_for(program)
    point_out_misplaced(program, ("--html", "--fail-on", "--memory-limit", "--max-peak", "--no-source", "--numerics"))
    folder = _capture_folder(options.folder, program)
    spare = Path(tempfile.gettempdir(), f"gradhound-{os.urandom(8).hex()}")
    limits = (options.deep, options.steps, options.memory_limit)
    settings = Settings(str(folder), os.getcwd(), tuple(program), os.getpid(), *limits, spare=str(spare))
    settings = settings._replace(numerics=options.numerics or config_for(Path.cwd()).numerics)

    at_start = kill_counts()
    kills = functools.cache(lambda: _outcome().KillWatch(os.getpid(), at_start))
    status = supervise(command, settings, lambda: _outcome().notifier(settings, ignore, kills()))
    verdict = _outcome().tell(options, settings, status, ignore, kills().explain(status), command[0] != python())

    if status < 0:
        signals.die_of(-status)
        return 128 - status
    if not status and options.require_watch and (verdict is None or verdict.status != "complete"):
        say("--require-watch fails this run, as it was not watched to its end")
        return NOT_WATCHED
    return status or _outcome().status_for(verdict, options)


def _outcome() -> Any:
    """The records and the diagnosis are slow to import, so that waits until the program has started."""
    from gradhound._cli import outcome

    return outcome


def _capture_folder(chosen: Path | None, program: list[str]) -> Path:
    if chosen is not None:
        folder = folders.prepare_folder(chosen)
        if not captures_in(folder):
            return folder
        folder = folders.new_folder(folder, program)
        say(f"{chosen} already has captures, so this run's go to {folder}")
        return folder
    try:
        return folders.new_default_folder(program)
    except OSError as error:
        folder = Path(tempfile.mkdtemp(prefix="gradhound-"))
        say(f"cannot write to {folders.DEFAULT_PARENT} here ({error.strerror}), so the captures go to {folder}")
        return folder
