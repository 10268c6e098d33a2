"""Where installed files lie: in the usual folders, or in one of any name after `pip install --target`."""

from __future__ import annotations

import functools
import glob
import os
from collections.abc import Callable

from gradhound._source import files

PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})


def target_folder(file: str, is_searched: Callable[[str], bool] = bool) -> str:
    """The folder above a file whose installer recorded it, or "". The user's own files may lie in it too."""
    folder = file
    while folder != (folder := os.path.dirname(folder)):
        if is_searched(folder) and file[len(folder) :].lstrip(os.sep).replace(os.sep, "/") in _recorded(folder):
            return folder
    return ""


@functools.cache
def _recorded(folder: str) -> frozenset[str]:
    """Not by `importlib.metadata`, which is slow to import and also lists the sources of an editable project."""
    records = glob.glob(os.path.join(glob.escape(folder), "*.dist-info", "RECORD"))
    lines = (line for record in records for line in files.read(record).decode(errors="replace").splitlines())
    # A script is recorded as ../../bin/name, and then moved to the folder's own bin.
    paths = (line.partition(",")[0].rpartition("../")[2] for line in lines)
    return frozenset(path for path in paths if path.endswith(".py") or path.startswith("bin/"))
