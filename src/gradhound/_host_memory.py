"""How much memory the machine, or the container or job that we run in, has."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gradhound._source import files


def host_capacity(root: Path = Path("/")) -> int | None:
    sizes = []
    with contextlib.suppress(AttributeError, ValueError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    sizes += [group.limit for group in control_groups(root) if group.limit]
    return min((size for size in sizes if size > 0), default=None)


class ControlGroup(NamedTuple):
    folder: Path
    is_version_1: bool

    @property
    def limit(self) -> int | None:
        text = files.read(self.folder / ("memory.limit_in_bytes" if self.is_version_1 else "memory.max")).strip()
        return int(text) if text.isdigit() else None  # a group with no limit says "max"

    @property
    def in_use(self) -> int | None:
        """Without the cache of files, which the kernel gives up before it kills."""
        stat = figures_in(self.folder / "memory.stat")
        names = (b"total_rss", b"total_shmem") if self.is_version_1 else (b"anon", b"shmem")
        return sum(stat.get(name, 0) for name in names) if stat else None

    @property
    def kills(self) -> int:
        """Of its processes, for lack of memory: at any group's limit, or the machine's."""
        file = "memory.oom_control" if self.is_version_1 else "memory.events"
        return figures_in(self.folder / file).get(b"oom_kill", 0)

    @property
    def times_at_limit(self) -> int:
        if self.is_version_1:
            return int(files.read(self.folder / "memory.failcnt").strip() or 0)
        return figures_in(self.folder / "memory.events").get(b"oom", 0)


class KillCounts(NamedTuple):
    """Processes killed so far for lack of memory."""

    machine: int
    by_group: dict[ControlGroup, int]
    times_at_limit: dict[ControlGroup, int]


def kill_counts(root: Path = Path("/")) -> KillCounts:
    groups = [each for each in control_groups(root) if each.in_use is not None]
    machine = figures_in(root / "proc/vmstat").get(b"oom_kill", 0)
    return KillCounts(machine, {each: each.kills for each in groups}, {each: each.times_at_limit for each in groups})


def figures_in(file: Path) -> dict[bytes, int]:
    """Of the kernel's files with a name and a number on each line."""
    lines = (line.split() for line in files.read(file).splitlines())
    return {
        each[0].rstrip(b":"): int(each[1]) * (1024 if each[2:] == [b"kB"] else 1)
        for each in lines
        if each[1:] and each[1].isdigit()
    }


def control_groups(root: Path) -> Iterator[ControlGroup]:
    """Ours and then those above it, in both layouts that Linux has."""
    for group in os.fsdecode(files.read(root / "proc/self/cgroup")).splitlines():
        controllers, _, name = group.partition(":")[2].partition(":")
        if not controllers or "memory" in controllers.split(","):
            path = Path(name.lstrip("/"))
            for each in (path, *path.parents):
                yield ControlGroup(root / "sys/fs/cgroup" / controllers / each, bool(controllers))
