"""Tells the machines of one job from separate runs, in a folder that holds several folders of captures."""

from __future__ import annotations

from pathlib import Path

from gradhound._capture.reader import read_all
from gradhound._capture.records import Process


def of_latest_run(captures: list[Path]) -> list[Path]:
    """No rank comes twice in one job, so a folder that repeats a later folder's rank is from an earlier run."""
    folders: dict[Path, list[Path]] = {}
    for capture in captures:
        folders.setdefault(capture.parent, []).append(capture)
    if len(folders) < 2:
        return captures
    latest: list[Path] = []
    taken: set[int] = set()
    for paths in sorted(folders.values(), key=_last_written, reverse=True):
        processes = [process for evidence in read_all(paths)[0] for process in evidence.all(Process)]
        ranks = {process.rank for process in processes if process.rank is not None} or ({0} if processes else set())
        if taken.isdisjoint(ranks):
            latest += paths
        taken |= ranks
    return sorted(latest)


def _last_written(paths: list[Path]) -> int:
    return max((path.stat().st_mtime_ns for path in paths if path.exists()), default=0)
