"""The program's loops, their steps, and memory over those steps."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gradhound._capture.records import HOST, Bytes, Loop, LoopKind, Reading, Sample
from gradhound._watcher.graph.tagging import Backward, live_tags
from gradhound._watcher.program.comprehensions import ComprehensionResults
from gradhound._watcher.runtime import schedule, torch_api
from gradhound._watcher.runtime.allocators import Allocators
from gradhound._watcher.runtime.schedule import CensusPlan
from gradhound._watcher.runtime.sites import Site, stack_of

MOST_LOOPS = 64
_MOST_SAMPLES = 128
_MOST_READINGS = 24
_MOST_BACKWARDS = 256
_TICKS_REPLAYED = 12  # enough to show which loops take turns
_TAG_MALLOC_BYTES = 96
_COUNTED_RUNS = 2
_FOLLOWER_GAPS = 4  # readings that a loop skips when another, in step with it, takes them
_BACKWARD_KINDS = ("backward", "grad")


@dataclass(slots=True)
class MemorySeries:
    levels: deque[int] = field(default_factory=lambda: deque(maxlen=3))
    samples: list[Sample] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)  # one for each census
    stride: int = 1
    next_sample: int = 0
    highest: int = 0

    @property
    def is_rising(self) -> bool:
        return len(self.levels) > 1 and list(self.levels) == sorted(set(self.levels))

    @property
    def rise(self) -> int:
        """Since the reading before. With batches of many sizes every other reading is higher, which tells nothing."""
        is_telling = len(self.levels) > 1 and (self.is_rising or self.levels[-1] == self.highest)
        return self.levels[-1] - self.levels[-2] if is_telling else 0

    def add_sample(self, step: int, allocated: Bytes) -> None:
        """Older detail is thinned, but the newest sample is always there."""
        self.levels.append(sum(allocated.values()))
        self.highest = max(self.highest, self.levels[-1])
        if len(self.samples) > 1 and self.samples[-1].step - self.samples[-2].step < self.stride:
            self.samples.pop()
        self.samples.append(Sample(step, allocated))
        if len(self.samples) > _MOST_SAMPLES:
            self.samples = self.samples[::2]
            self.stride = max(1, (step - self.samples[0].step) // len(self.samples))

    def add_reading(self, reading: Reading) -> None:
        self.readings.append(reading)
        if len(self.readings) > _MOST_READINGS:
            self.readings = self.readings[::2]


@dataclass(slots=True)
class CensusTiming:
    is_wanted: bool
    plan: CensusPlan = field(default_factory=CensusPlan)
    runs: int = 0  # from the loop's entry to its exit
    run_steps: int = 0
    longest_run: int = 0


@dataclass(slots=True, eq=False)
class LoopState:
    index: int
    kind: LoopKind
    site: Site
    census: CensusTiming
    comprehension: ComprehensionResults | None = None
    memory: MemorySeries = field(default_factory=MemorySeries)
    ticks: deque[int] = field(default_factory=lambda: deque(maxlen=3))
    steps: int = 0
    traced_steps: int = 0
    counted: bool = True
    steps_unseen: bool = False  # since the last census
    adapts_weights: bool = False
    samples_actions: bool = False
    in_eval_mode: bool = False
    # All that the fast path reads, besides `steps`.
    is_fast_until: int = 0
    clock: int = 0
    usual_nodes: int = 0

    @property
    def key(self) -> str:
        return str(self.index)

    @property
    def calls_backward(self) -> bool:
        return self.kind in _BACKWARD_KINDS

    def count_run(self, steps: int, is_first: bool) -> None:
        """For a loop with no backward. What grows from one run of it to the next is an outer loop's to find, so
        only its first runs get censuses, and later any that is much longer."""
        census = self.census
        if is_first:
            census.runs, census.is_wanted = census.runs + 1, False
            census.longest_run, census.run_steps = max(census.longest_run, census.run_steps), 0
        census.run_steps += steps
        self.counted &= self.kind != "plain" or census.run_steps < schedule.PLAIN_LOOP_STEPS
        self.traced_steps += steps
        if not census.is_wanted and (census.runs <= _COUNTED_RUNS or census.run_steps > 2 * census.longest_run):
            census.is_wanted = True
            census.plan = CensusPlan(due=self.steps + max(steps, 3 - census.run_steps), origin=self.steps + 1)

    def record(self, capacity: Bytes) -> Loop:
        facts = (self.steps, self.traced_steps, self.counted, self.adapts_weights, self.samples_actions)
        memory = tuple(self.memory.samples), tuple(self.memory.readings), capacity
        return Loop(self.key, self.kind, stack_of(self.site), *facts, *memory)


class Loops:
    def __init__(self) -> None:
        self.loops: dict[Site, LoopState] = {}
        self.backwards = 0
        self.backward_log: deque[tuple[Any, ...]] = deque(maxlen=_MOST_BACKWARDS)
        """The fields of a `Backward`, with its flags as the program gave them, and the nodes made for it.
        A call that has no entry repeated the one before."""
        self.repeating: LoopState | None = None  # the loop whose next plain call, if of the usual size, needs no entry
        self.allocators = Allocators()
        self.ticks = 0
        self._backwards_ticked = 0
        self._spent = 0.0
        self.clock = schedule.RunClock()

    def __iter__(self) -> Iterator[LoopState]:
        return iter(self.loops.values())

    @property
    def training_steps(self) -> int:
        return max((loop.steps for loop in self if loop.calls_backward), default=0)

    def lose_count(self) -> None:
        """A trace has ended between two backward calls, so a forward loop may be running on unseen."""
        last_backward = max((loop.ticks[-1] for loop in self if loop.ticks and loop.calls_backward), default=0)
        for loop in self:
            if loop.ticks and loop.ticks[-1] > last_backward:
                loop.counted, loop.steps_unseen = False, True
                loop.census.plan = loop.census.plan.restarted(loop.steps + 1)

    def loop_at(self, site: Site, kind: LoopKind) -> LoopState | None:
        loop = self.loops.get(site)
        room = MOST_LOOPS if kind in ("backward", "grad", "forward") else MOST_LOOPS // 2
        if loop is None and len(self.loops) < room:
            loop = self.loops[site] = LoopState(len(self.loops), kind, site, CensusTiming(kind in _BACKWARD_KINDS))
            loop.comprehension = None if loop.calls_backward else ComprehensionResults.of(site)
        elif loop is not None and loop.kind == "plain":
            loop.kind = kind
        return loop

    def note_backward(self, site: Site, step: int, options: tuple[Any, ...], fills: bool) -> Backward:
        self.backwards += 1
        self._backwards_ticked += 1
        self.repeating = None
        entry = (self.backwards, site, step, options[1], options[2], fills, torch_api.sequence_number(), 0)
        self.backward_log.append(entry)
        return _backward(entry, 0)

    def recent_backwards(self, most: int = _MOST_BACKWARDS) -> list[Backward]:
        calls: list[Backward] = []
        following = self.backwards + 1
        # The last alone needs no copy, which guards against another thread's appending.
        log = [self.backward_log[-1]] if most == 1 and self.backward_log else list(self.backward_log)
        for entry in reversed(log):
            repeats = range(max(1, following - entry[0]))  # threads may have logged out of order
            calls += [_backward(entry, repeat) for repeat in repeats[::-1][: most - len(calls)]]
            following = entry[0]
            if len(calls) == most:
                break
        return calls[::-1]

    def catch_up(self) -> Backward | None:
        """Ticks for the steps that took the fast path. Returns the last of them."""
        unticked, self._backwards_ticked = self.backwards - self._backwards_ticked, self.backwards
        if unticked <= 0:
            return None
        latest = self.recent_backwards(min(unticked, _TICKS_REPLAYED))
        self.ticks += unticked - len(latest)
        for call in latest:
            self.ticks += 1
            if loop := self.loops.get(call.site):
                loop.ticks.append(self.ticks)
        return latest[-1]

    def turn(self, loop: LoopState, steps: int) -> None:
        self.ticks += 1
        loop.steps += steps
        loop.ticks.append(self.ticks)
        memory, is_established = loop.memory, loop.census.plan.is_established
        if loop.steps < memory.next_sample:
            return
        # On a fragmented heap one reading can take 50 ms, so each is timed.
        is_open_question = loop.steps <= schedule.EARLY_STEPS or (memory.is_rising and not is_established)
        budget = schedule.EARLY_SAMPLING if is_open_question else schedule.SAMPLING
        elapsed = self.clock.seconds()
        if budget.allows(self._spent, elapsed):
            began = time.thread_time()
            memory.add_sample(loop.steps, self.allocated())
            self._spent += time.thread_time() - began
        memory.next_sample = schedule.next_sample(loop.steps, elapsed, memory.rise, is_established)
        if loop.steps > schedule.EARLY_STEPS and self.follows_another(loop):
            memory.next_sample += _FOLLOWER_GAPS * (memory.next_sample - loop.steps)

    def allocated(self) -> Bytes:
        allocated = self.allocators.allocated()
        allocated[HOST] -= _TAG_MALLOC_BYTES * live_tags()
        return allocated

    def follows_another(self, loop: LoopState) -> bool:
        """It turns in lockstep with an earlier loop, whose censuses see all that its own would."""
        for other in self.loops.values():
            if other.index < loop.index and (other.calls_backward or other.kind == loop.kind):
                ticks = [
                    tick for pair in zip(reversed(loop.ticks), reversed(other.ticks), strict=False) for tick in pair
                ]
                if len(ticks) >= 4 and ticks == sorted(ticks, reverse=True):
                    return True
        return False


def _backward(entry: tuple[Any, ...], repeat: int) -> Backward:
    number, site, step, retains, creates, fills, clock, nodes = entry
    return Backward(number + repeat, site, step + repeat, bool(retains), bool(creates), fills, clock + repeat * nodes)
