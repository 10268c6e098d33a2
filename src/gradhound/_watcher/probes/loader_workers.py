"""Reads the memory of DataLoader workers from outside, so that nothing of ours has to run in them."""

from __future__ import annotations

import time
from dataclasses import replace
from types import FrameType

from gradhound._capture.records import HOST, Sample, Workers
from gradhound._source import files
from gradhound._source.statements import statements_of
from gradhound._watcher.probe import Probe, Run
from gradhound._watcher.program.loops import LoopState
from gradhound._watcher.runtime import passive, schedule
from gradhound._watcher.runtime.frames import variable
from gradhound._watcher.runtime.sites import Site, site_key, stack_of

_MOST_LOADERS = 4
_MOST_SAMPLES = 32
_FIRST_STEP = 3  # by now the workers have started and filled their queues
_LONGER = 1.4
_WRAPPED_DATASETS = 4


def private_bytes(pid: int) -> int | None:
    """Unlike resident memory, this rises when a forked process writes to a page that it shared, and so copies it."""
    figures = files.read(f"/proc/{pid}/smaps_rollup").partition(b"Private_Dirty:")[2].split()
    return 1024 * int(figures[0]) if figures else None  # it has ended, or this is not Linux


class WorkerGroup:
    """The workers of one pass over a loader, or of every pass if they are persistent."""

    def __init__(self, facts: Workers, pids: tuple[int, ...], born: int) -> None:
        self.facts = facts
        self.pids = pids
        self.born = born
        self.due = born + _FIRST_STEP


class LoaderWorkers(Probe):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._groups: dict[Site, WorkerGroup] = {}
        self._rises: dict[Site, int] = {}
        self._spent = 0.0

    def workers_started(self, pids: tuple[int, ...], frame: FrameType) -> None:
        site = self.run.user.site_of(frame)
        if site in self._groups or len(self._groups) < _MOST_LOADERS:
            facts = Workers(site_key(site), stack_of(site), len(pids))
            self._groups[site] = WorkerGroup(
                self._with_store(facts, variable(frame, "loader")), pids, self.run.loops.ticks
            )

    def loop_turned(self, loop: LoopState) -> None:
        now = self.run.loops.ticks  # the steps of all loops
        for site, group in list(self._groups.items()):
            if now >= group.due and self.run.loops.clock.allows(schedule.WORKER_SAMPLING, self._spent):
                began = time.thread_time()
                self._sample(site, group, now)
                self._spent += time.thread_time() - began

    def _sample(self, site: Site, group: WorkerGroup, now: int) -> None:
        sizes, age = [private_bytes(pid) for pid in group.pids], now - group.born
        if None in sizes:
            del self._groups[site]
            return
        group.due = group.born + max(age + 1, round(age * _LONGER))
        samples = (*group.facts.samples, Sample(age, {HOST: sum(filter(None, sizes))}))[-_MOST_SAMPLES:]
        group.facts = replace(group.facts, samples=samples)
        rise = samples[-1].allocated[HOST] - samples[0].allocated[HOST]
        if rise > self._rises.get(site, 0):  # of all passes, the one that rose most is kept
            self._rises[site] = rise
            self.run.emit(group.facts)

    def _with_store(self, facts: Workers, dataset: object) -> Workers:
        """The one statement of the dataset's class, outside its constructor, that fills an attribute."""
        for _ in range(_WRAPPED_DATASETS):
            dataset = passive.instance_dict(dataset).get("dataset", dataset)
        methods = [each for name, each in passive.instance_dict(type(dataset)).items() if name != "__init__"]
        codes = [each.__code__ for each in methods if type(each) is type(private_bytes)]
        found = [
            ((code.co_filename, statement.first, code.co_qualname), path)
            for code in codes
            if self.run.user.is_blamed(code.co_filename)
            for statement in statements_of(code.co_filename)
            if statement.first in {line for _, _, line in code.co_lines()}
            for path in statement.fills
            if path.name == "self"
        ]
        if len(found) != 1:
            return facts
        spot, path = found[0]
        return replace(
            facts, store=stack_of((spot,)), holder=passive.class_name(dataset) + path.text.removeprefix("self")
        )
