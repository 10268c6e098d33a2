"""Tells the user's code from libraries, and names places in it."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import FileFinder
from traceback import walk_tb
from types import FrameType, ModuleType, TracebackType

from gradhound._capture.records import Line, Stack
from gradhound._source import files
from gradhound._source.installed import PACKAGE_FOLDERS, target_folder
from gradhound._source.statements import statement_at
from gradhound._watcher.runtime import notebook

Spot = tuple[str, int, str]
"""File, line and function."""
Site = tuple[Spot, ...]
"""The user's frames, outermost first."""

OURS = os.path.normpath(os.path.join(__file__, "../../..")) + os.sep
_DEEPEST_RECORDED = 12
_LONGEST_CHAIN = 20  # of errors
_LONGEST_SOURCE = 300


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple({os.path.join(form(path), "") for path in paths for form in (os.path.abspath, os.path.realpath)})


class CodeMap(dict[str, bool]):
    """Which files are blamed, traced, and searched from. Today each is true of just the user's own."""

    is_blamed = is_traced = has_roots = dict[str, bool].__getitem__

    def __init__(self, torch_file: str) -> None:
        paths = sysconfig.get_paths()
        self._never = (*_folders(os.path.dirname(torch_file)), OURS)
        self._installed = _folders(paths["stdlib"], paths["platstdlib"], paths["scripts"], site.getusersitepackages())
        self._adopted: tuple[str, ...] = ()
        self.adoptions = 0
        self._modules: tuple[object, list[str]] = (None, [])

    def __missing__(self, file: str) -> bool:
        self[file] = answer = self._decide(file)
        return answer

    def _decide(self, file: str) -> bool:
        if file.startswith("<"):
            return file.startswith(("<stdin", "<ipython", "<python-input"))
        if file.startswith(self._never) or f"{os.sep}torchinductor_" in file:
            return False
        if file.startswith(self._adopted):
            return True
        return not (file.startswith(self._installed) or installed_package(file) or _target_of(file))

    def is_library(self, file: str) -> bool:
        """Of an installed package other than torch."""
        return not self[file] and not file.startswith(self._never) and bool(installed_package(file))

    def adopt_program(self, frame: FrameType) -> None:
        """With none of the user's files on the stack, the program itself is installed, or was given with -c."""
        self.adoptions += 1
        for outer in reversed(list(frames_from(frame))):
            file = outer.f_code.co_filename
            package = installed_package(file)
            if file == "<string>":
                self[file] = True
                return
            if package and not file.startswith(self._never):
                self._adopted += (package,)
                self.clear()
                return

    def files(self) -> list[str]:
        """The user's files that have been seen to run."""
        return [file for file, is_users in list(self.items()) if is_users]

    def modules(self) -> list[str]:
        """The names of the user's modules. Thousands are loaded, so they are sorted out again only after an import."""
        stamp = (len(sys.modules), self._adopted)
        if stamp != self._modules[0]:
            modules = list(sys.modules.items())
            paths = {name: vars(each).get("__file__") for name, each in modules if type(each) is ModuleType}
            own = [name for name, file in paths.items() if type(file) is str and self[file] and file.endswith(".py")]
            self._modules = stamp, own
        return self._modules[1]

    def site_of(self, frame: FrameType | None) -> Site:
        spots = []
        while frame is not None:
            code = frame.f_code
            if self[code.co_filename]:
                spots.append((code.co_filename, frame.f_lineno or 0, code.co_qualname))
            frame = frame.f_back
        return tuple(reversed(spots))

    def site_of_traceback(self, traceback: TracebackType | None) -> Site:
        places = ((frame.f_code, line) for frame, line in walk_tb(traceback))
        return tuple((code.co_filename, line or 0, code.co_qualname) for code, line in places if self[code.co_filename])


def installed_package(file: str) -> str:
    parts = file.split(os.sep)
    for index, part in enumerate(parts[:-1]):
        if part in PACKAGE_FOLDERS:
            return os.sep.join(parts[: index + 2]) + (os.sep if index + 2 < len(parts) else "")
    folder = _target_of(file)
    top, inner, _ = file[len(folder) + 1 :].partition(os.sep)
    # A script in bin is no package: the program that it starts is the one to adopt.
    return os.path.join(folder, top + inner) if folder and top != "bin" else ""


@functools.lru_cache(maxsize=4096)
def _target_of(file: str) -> str:
    return target_folder(file, _is_imported_from)


@functools.cache
def _is_imported_from(folder: str) -> bool:
    """Python has listed such a folder already. Any other may be huge, or on a slow disk."""
    finders = list(sys.path_importer_cache.values())
    return any(type(each) is FileFinder and each.path.rstrip(os.sep) == folder for each in finders)


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(OURS)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def causes_of(error: BaseException | None) -> list[BaseException]:
    """The error itself first."""
    chain: list[BaseException] = []
    while error is not None and len(chain) < _LONGEST_CHAIN:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def frames_of_error(last: BaseException | None) -> list[FrameType]:
    return [frame for error in causes_of(last) for frame, _ in walk_tb(error.__traceback__) if not is_ours(frame)]


def site_key(site: Site) -> str:
    return ";".join(f"{file}:{line}" for file, line, _ in site)


def line_of(spot: Spot) -> Line:
    file, number, function = spot
    statement = statement_at(file, number)
    lines = range(statement.first, statement.last + 1) if statement else (number,)
    texts = (files.source_line(file, each) for each in lines)
    comments = " ".join(text[text.index("#") :].strip() for text in texts if "#" in text and "gradhound:" in text)
    source = files.source_line(file, number).rstrip()
    return Line(notebook.cell_name(file), number, function, source[:_LONGEST_SOURCE], comments[-_LONGEST_SOURCE:])


def stack_of(site: Site | None) -> Stack:
    return tuple(line_of(spot) for spot in (site or ())[-_DEEPEST_RECORDED:])


def comes_after(site: Site, other: Site) -> bool:
    """Both are in one function's call, and `site` is further down in it."""
    depth = len(common_start([site, other]))
    if depth >= min(len(site), len(other)):
        return False
    (file, line, function), (other_file, other_line, other_function) = site[depth], other[depth]
    return (file, function) == (other_file, other_function) and line > other_line


def common_start(sites: list[Site]) -> Site:
    shared = []
    for spots in zip(*sites, strict=False):
        if len(set(spots)) > 1:
            break
        shared.append(spots[0])
    return tuple(shared)
