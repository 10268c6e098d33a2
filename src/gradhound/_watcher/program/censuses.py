"""Counts the tensors that the program's variables lead to, on request and when a loop's schedule calls for it."""

from __future__ import annotations

import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

from torch import nn

from gradhound._capture.records import HOST, Blind, Reading, Record
from gradhound._watcher.graph.tagging import GraphReader
from gradhound._watcher.heap import sampling
from gradhound._watcher.heap.census import Carriers, Census, rounded
from gradhound._watcher.heap.search import DEEPEST, MOST_OBJECTS, Root, Search, roots_of, running_frames
from gradhound._watcher.program.loops import Loops, LoopState
from gradhound._watcher.runtime import passive, schedule, torch_api
from gradhound._watcher.runtime.allocators import resident_bytes
from gradhound._watcher.runtime.passive import collector_paused
from gradhound._watcher.runtime.sites import CodeMap

MOST_REMEMBERED_LOOPS = 6
_SMALL_LOOPS = ("plain", "operations", "layers")
_PLAIN_LOOP_BYTES = 16 * 1024
_DEAR_SEARCH = 25_000  # objects at the very start, which are a data set


class LoopCensus(NamedTuple):
    loop: LoopState
    frame: FrameType
    census: Census
    reading: Reading
    collector_enabled: bool


class Censuses:
    def __init__(self, user: CodeMap, graph: GraphReader, loops: Loops, emit: Callable[[Record], None]) -> None:
        self.library_roots: list[Root] = []  # variables of libraries that have been seen to hold tensors
        self.too_deep: set[int] = set()  # holders whose graphs are no longer walked
        self.saving_nothing: set[int] = set()  # holders whose graphs grow, but keep no tensor
        self._user, self._graph, self._loops, self._emit = user, graph, loops, emit
        self._carriers: OrderedDict[LoopState, Carriers] = OrderedDict()
        self._allowances = list(sampling.ALLOWANCES)
        self._has_searched = False
        self._spent = self._last_cost = self._spent_in_small_loops = 0.0

    def take_if_due(self, loop: LoopState, frame: FrameType, shows_growth: Callable[[LoopCensus], bool]) -> bool:
        """At each turn of a loop. Returns whether a census was taken."""
        if not self._is_due(loop):
            return False
        began, before, level = time.thread_time(), self._spent, self._loops.allocated()
        with collector_paused() as collector_enabled:
            growing = shows_growth(self._of_loop(loop, frame, level, collector_enabled))
        loop.steps_unseen = False
        loop.census.plan = loop.census.plan.after_census(loop.steps, sum(level.values()), growing)
        self._spent += time.thread_time() - began
        self._last_cost = self._spent - before
        self._spent_in_small_loops += self._last_cost * (loop.kind in _SMALL_LOOPS)
        return True

    def _is_due(self, loop: LoopState) -> bool:
        timing, levels = loop.census, loop.memory.levels
        if not timing.is_wanted:
            return False
        if loop.steps < timing.plan.due and levels and timing.plan.is_surprising(loop.steps, min(levels)):
            timing.plan = timing.plan.restarted(loop.steps)
        plan, is_rising = timing.plan, loop.memory.is_rising
        has_risen = is_rising and levels[-1] - levels[-2] >= _PLAIN_LOOP_BYTES
        if loop.steps < plan.due or (loop.kind == "plain" and not (plan.growing or has_risen)):
            return False
        budget = schedule.SUSPICIOUS_CENSUS if plan.growing or plan.surprised or is_rising else schedule.ROUTINE_CENSUS
        budget = schedule.FOLLOW_UP_CENSUS if plan.is_established else budget
        spent = self._spent + plan.is_established * self._last_cost  # each follow-up has more to count
        allows = self._loops.clock.allows
        has_share = loop.kind not in _SMALL_LOOPS or allows(schedule.SMALL_LOOP_CENSUS, self._spent_in_small_loops)
        if has_share and allows(budget, spent) and not self._loops.follows_another(loop):
            return True
        if loop.steps > schedule.TRACED_STEPS:
            timing.plan = plan.postponed(loop.steps)
        return False

    def _of_loop(self, loop: LoopState, frame: FrameType, allocated: dict[str, int], collects: bool) -> LoopCensus:
        resident, census = resident_bytes(), self.take(running_frames(frame), loop)
        overall, reserved = census.overall, self._loops.allocators.reserved()
        explained = {device: overall.own.get(device, 0) + overall.saved.get(device, 0) for device in allocated}
        explained[HOST] += overall.arrays
        counts = round(overall.nodes), round(overall.tensors)
        reading = Reading(loop.steps, allocated, rounded(explained), reserved, resident, *counts)
        loop.memory.add_reading(reading)
        return LoopCensus(loop, frame, census, reading, collects)

    @contextlib.contextmanager
    def outside_budget(self) -> Iterator[None]:
        """For work at a census that is limited in another way."""
        began = time.thread_time()
        yield
        self._spent -= time.thread_time() - began

    def search(self, frames: list[FrameType]) -> Search:
        search = Search(self._user, allowance=self._allowances[0]).extend(roots_of(frames, self._user))
        is_dear = search.cut_short or (not self._has_searched and len(search.entries) > _DEAR_SEARCH)
        self._has_searched = True
        if is_dear and len(self._allowances) > 1:  # for good, so that censuses can be compared
            del search, self._allowances[0]
            return self.search(frames)
        if search.cut_short:
            self._emit(Blind("objects", f"some holders: a census stops at {MOST_OBJECTS:,} objects"))
        if search.met_depth:
            self._emit(Blind("depth", f"holders nested more than {DEEPEST} deep"))
        return search.extend([[(root, root.value(frames)) for root in self.library_roots]], into_libraries=True)

    def take(self, frames: list[FrameType], loop: LoopState | None = None) -> Census:
        search = self.search(frames)
        if loop is None:
            census = Census(search, self._graph, Carriers(), set(), {})
        else:
            unnamed = loop.comprehension.join(search) if loop.comprehension else {}
            carriers = self._carriers.setdefault(loop, Carriers())
            self._carriers.move_to_end(loop)
            if len(self._carriers) > MOST_REMEMBERED_LOOPS:
                self._carriers.popitem(last=False)
            is_known = loop.census.plan.is_established
            census = Census(search, self._graph, carriers, self.too_deep, unnamed, is_follow_up=is_known)
        for device in census.overall.own:
            self._loops.allocators.notice(device)
        return census

    def name_weights(self, frame: FrameType, weights: set[int]) -> str:
        """The smallest module that has them all, or else the path of the first."""
        with collector_paused():
            search = self.search(running_frames(frame))
        entries = [entry for entry in search.tensors if torch_api.identity(entry.value) in weights]
        in_modules = [entry for entry in entries if entry.parent and passive.is_a(entry.parent.value, nn.Module)]
        if len(in_modules) > 1:
            shared = set.intersection(*(set(entry.lineage()) for entry in in_modules))
            owner = next((each for each in in_modules[0].lineage() if each in shared), None)
            if owner is not None:
                return str(owner.route())
        if len(entries) > 1 and not in_modules:  # DistributedDataParallel has a list of its own
            shared = set.intersection(*(set(entry.lineage()) for entry in entries))
            if owner := next(
                (e for e in entries[0].lineage() if e in shared and passive.is_a(e.value, nn.Module)), None
            ):
                return str(owner.route())
        return str((in_modules or entries)[0].route()) if entries else ""
