"""The program's loops, their steps, and memory over those steps."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from gradhound._capture.records import HOST, Bytes, Loop, LoopKind, Reading, Sample
from gradhound._diagnose import plan
from gradhound._diagnose.plan import AuditedSizes, CensusPlan
from gradhound._watcher import torch_api
from gradhound._watcher.graph import Backward, live_tags
from gradhound._watcher.memory import Allocators
from gradhound._watcher.sites import Site, stack_of
from gradhound._watcher.unnamed import UnnamedResults

MOST_LOOPS = 64
_MOST_SAMPLES = 128
_MOST_READINGS = 24
_MOST_BACKWARDS = 256
_TICKS_REPLAYED = 12  # enough to show which loops take turns
_TAG_MALLOC_BYTES = 96
_SURVEYED_RUNS = 2


@dataclass(slots=True, eq=False)  # with this many attributes in a dict, a coasting step would be slower
class LoopState:
    index: int
    kind: LoopKind
    site: Site
    steps: int = 0
    traced_steps: int = 0
    audit: int = 0  # the last audit in which it turned
    audit_steps: int = 0
    counted: bool = True
    steps_unseen: bool = False  # since the last census
    adapts_weights: bool = False
    samples_actions: bool = False
    in_eval_mode: bool = False
    plan: CensusPlan = field(default_factory=CensusPlan)
    ticks: deque[int] = field(default_factory=lambda: deque(maxlen=3))
    levels: deque[int] = field(default_factory=lambda: deque(maxlen=3))
    readings: list[Reading] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    stride: int = 1
    next_sample: int = 0
    coasts_until: int = 0  # before this step nothing is due
    clock: int = 0
    usual_nodes: int = 0
    audited_sizes: AuditedSizes = field(default_factory=AuditedSizes)
    last_unusual_step: int = 1
    audit_at: int = 0
    predicted_step: int = 0
    written_steps: int | None = None  # when the capture was last brought up to date
    unnamed: UnnamedResults | None = field(init=False)
    is_surveyed: bool = field(init=False)
    run: int = 0
    _runs: int = 0
    _longest_run: int = 0

    def __post_init__(self) -> None:
        self.unnamed = None if self.calls_backward else UnnamedResults.of(self.site)
        self.is_surveyed = self.calls_backward

    @property
    def key(self) -> str:
        return str(self.index)

    @property
    def calls_backward(self) -> bool:
        return self.kind in ("backward", "grad")

    @property
    def is_rising(self) -> bool:
        return len(self.levels) > 1 and list(self.levels) == sorted(set(self.levels))

    def count_run(self, steps: int, is_first: bool) -> None:
        """For a loop with no backward. What grows from one run of it to the next is an outer loop's to find, so
        only its first runs get censuses, and later any that is much longer."""
        if is_first:
            self._runs += 1
            self._longest_run, self.run = max(self._longest_run, self.run), 0
            self.is_surveyed = False
        self.run += steps
        self.counted &= self.kind != "plain" or self.run < plan.PLAIN_LOOP_STEPS
        self.traced_steps += steps
        if not self.is_surveyed and (self._runs <= _SURVEYED_RUNS or self.run > 2 * self._longest_run):
            self.is_surveyed = True
            self.plan = CensusPlan(due=self.steps + max(steps, 3 - self.run), origin=self.steps + 1)

    def add_sample(self, allocated: Bytes) -> None:
        """Older detail is thinned, but the newest sample is always there."""
        self.levels.append(sum(allocated.values()))
        if len(self.samples) > 1 and self.samples[-1].step - self.samples[-2].step < self.stride:
            self.samples.pop()
        self.samples.append(Sample(self.steps, allocated))
        if len(self.samples) > _MOST_SAMPLES:
            self.samples = self.samples[::2]
            self.stride = max(1, (self.steps - self.samples[0].step) // len(self.samples))

    def add_reading(self, reading: Reading) -> None:
        self.readings.append(reading)
        if len(self.readings) > _MOST_READINGS:
            self.readings = self.readings[::2]

    def record(self, capacity: Bytes) -> Loop:
        return Loop(
            self.key,
            self.kind,
            stack_of(self.site),
            self.steps,
            self.traced_steps,
            self.counted,
            self.adapts_weights,
            self.samples_actions,
            tuple(self.samples),
            tuple(self.readings),
            capacity,
        )


class Clock:
    def __init__(self, allocators: Allocators) -> None:
        self.loops: dict[Site, LoopState] = {}
        self.backwards = 0
        self.backward_log: deque[tuple[Any, ...]] = deque(maxlen=_MOST_BACKWARDS)
        """The fields of a `Backward`, with its flags as the program gave them, and the nodes made for it.
        A call that has no entry repeated the one before."""
        self.repeating: LoopState | None = None  # the loop whose next plain call, if of the usual size, needs no entry
        self.allocators = allocators
        self.ticks = 0
        self._backwards_ticked = 0
        self._spent = 0.0
        self._started = time.monotonic()

    def loop_at(self, site: Site, kind: LoopKind) -> LoopState | None:
        loop = self.loops.get(site)
        room = MOST_LOOPS if kind in ("backward", "grad", "forward") else MOST_LOOPS // 2
        if loop is None and len(self.loops) < room:
            loop = self.loops[site] = LoopState(len(self.loops), kind, site)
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
        for entry in reversed(list(self.backward_log)):
            repeats = range(max(1, following - entry[0]))  # threads may have logged out of order
            calls += [_backward(entry, repeat) for repeat in repeats[::-1][: most - len(calls)]]
            following = entry[0]
            if len(calls) == most:
                break
        return calls[::-1]

    def catch_up(self) -> Backward | None:
        """Ticks for the steps that have coasted. Returns the last of them."""
        coasted, self._backwards_ticked = self.backwards - self._backwards_ticked, self.backwards
        if coasted <= 0:
            return None
        latest = self.recent_backwards(min(coasted, _TICKS_REPLAYED))
        self.ticks += coasted - len(latest)
        for call in latest:
            self.ticks += 1
            if loop := self.loops.get(call.site):
                loop.ticks.append(self.ticks)
        return latest[-1]

    def turn(self, loop: LoopState, steps: int) -> None:
        self.ticks += 1
        loop.steps += steps
        loop.ticks.append(self.ticks)
        if loop.steps < loop.next_sample:
            return
        # On a fragmented heap one reading can take 50 ms, so each is timed.
        is_open_question = loop.steps <= plan.EARLY_STEPS or (loop.is_rising and not loop.plan.is_established)
        budget = plan.EARLY_SAMPLING if is_open_question else plan.SAMPLING
        elapsed = time.monotonic() - self._started
        if budget.allows(self._spent, elapsed):
            began = time.thread_time()
            loop.add_sample(self.allocated())
            self._spent += time.thread_time() - began
        rise = loop.levels[-1] - loop.levels[-2] if len(loop.levels) > 1 else 0
        loop.next_sample = plan.next_sample(loop.steps, elapsed, rise, loop.plan.is_established)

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
