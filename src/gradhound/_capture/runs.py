"""Tells the machines of one job from separate runs, in a folder that holds several folders of captures."""

from __future__ import annotations

from pathlib import Path

from gradhound._capture.reader import read_all
from gradhound._capture.records import Loop


def of_latest_run(captures: list[Path]) -> list[Path]:
    """No rank comes twice in one job, so a folder that repeats a later folder's rank is from an earlier run."""
    folders: dict[Path, list[Path]] = {}
    for capture in captures:
        folders.setdefault(capture.parent, []).append(capture)
    if len(folders) < 2:
        return captures
    evidence = {folder: read_all(paths)[0] for folder, paths in folders.items()}
    has_ranks = any(each.rank is not None for processes in evidence.values() for each in processes)
    latest: list[Path] = []
    taken: set[int] = set()
    for folder in sorted(folders, key=lambda each: _last_written(folders[each]), reverse=True):
        # A launcher has neither a rank nor a loop.
        workers = [each for each in evidence[folder] if not has_ranks or each.rank is not None or each.all(Loop)]
        ranks = {each.rank or 0 for each in workers}
        if taken.isdisjoint(ranks):
            latest += folders[folder]
        taken |= ranks
    return sorted(latest)


def _last_written(paths: list[Path]) -> int:
    return max((path.stat().st_mtime_ns for path in paths if path.exists()), default=0)
