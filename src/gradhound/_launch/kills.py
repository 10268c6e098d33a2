"""Explains a kill for lack of the host's memory, which the killed process gets no time to do."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from gradhound._capture.records import HostProcess, Kill
from gradhound._host_memory import KillCounts, figures_in, kill_counts
from gradhound._source import files

_KILLED = (-9, 128 + 9)  # SIGKILL, which has no name on Windows. The second is how a shell passes it on
_NEAR_LIMIT = 0.5  # only from here are processes read, which takes the kernel some milliseconds a gigabyte
_MOST_PROCESSES = 16
_WORKER_NAME = b"pt_data_worker"  # which torch gives it


class KillWatch:
    """`at_start` is from before the program started. Without Linux's /proc it can only say "unknown"."""

    def __init__(self, supervisor: int, at_start: KillCounts, root: Path = Path("/")) -> None:
        self._supervisor, self._root, self._proc = supervisor, root, root / "proc"
        self._at_start, self._groups = at_start, list(at_start.by_group)
        self._last, self._read_at = Kill("", "unknown"), time.monotonic()

    def read(self) -> None:
        machine = figures_in(self._proc / "meminfo")
        total = machine.get(b"MemTotal", 0)
        levels = [(total - machine.get(b"MemAvailable", total), total)]
        levels += [(each.in_use or 0, limit) for each in self._groups if (limit := each.limit) and limit < total]
        in_use, limit = min(levels, key=lambda each: each[1] - each[0])
        if limit:
            found = list(self._processes(self._supervisor, is_main=True)) if in_use >= _NEAR_LIMIT * limit else []
            largest = tuple(sorted((each for each, _ in found), key=lambda each: -each.size)[:_MOST_PROCESSES])
            self._last = Kill("", "unknown", limit, in_use, 0, largest, sum(shared for _, shared in found))
            self._read_at = time.monotonic()

    def _processes(self, parent: int, is_main: bool = False) -> Iterator[tuple[HostProcess, int]]:
        """Each with its part of the shared memory."""
        lists: list[Path] = []
        with contextlib.suppress(OSError):
            lists += self._proc.glob(f"{parent}/task/*/children")
        for pid in (int(each) for file in lists for each in files.read(file).split()):
            memory = figures_in(self._proc / f"{pid}/smaps_rollup")
            is_worker = files.read(self._proc / f"{pid}/comm").strip() == _WORKER_NAME
            role: Literal["main", "loader-worker", "other"] = (
                "loader-worker" if is_worker else "main" if is_main else "other"
            )
            if (size := memory.get(b"Pss_Anon", memory.get(b"Pss", 0))) > 2**20:
                yield HostProcess(pid, role, size), memory.get(b"Pss_Shmem", 0)
            yield from self._processes(pid)

    def explain(self, status: int) -> Kill | None:
        """A launcher, or a DataLoader, turns the kill of one of its processes into an ordinary failure."""
        own = self._groups[:1]
        # Where the group is the whole machine's or the whole login's, the victim may be someone else's.
        is_confined = any(each.limit and each.limit < 2**60 for each in self._groups)
        has_victim = any(each.kills > self._at_start.by_group[each] for each in own)
        if status not in _KILLED and not (status and has_victim and is_confined):
            return None
        last = replace(self._last, seconds_before=round(time.monotonic() - self._read_at))
        if not (has_victim if own else kill_counts(self._root).machine > self._at_start.machine):
            return last
        full = next((each for each in self._groups if each.times_at_limit > self._at_start.times_at_limit[each]), None)
        if full is None:
            return replace(last, by="kernel")
        return replace(
            last, by="slurm" if any("slurm" in part for part in full.folder.parts) else "cgroup", limit=full.limit
        )
