"""How much time and work each way of looking may take, and when a loop's memory is next read."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from gradhound._capture.settings import Budget

# Tracing is paid for in units of one to five microseconds. Counting work, not time, makes short runs repeat exactly.
FIRST_TRACE_WORK = 600_000  # enough for the first steps of a large model, where most errors come
LATER_TRACE_WORK = 120_000
WHOLE_STEP_WORK = 3_000_000  # once, when weights get no gradient and no trace has reached a loss
CHEAP_TRACE_WORK = 60_000  # below this a trace goes on past its steps
IDLE_WORK = 100_000  # tracing stops after this much with no forward pass, as in data loading
BRIEF_WATCH_WORK = 30_000  # for the store into a holder whose growth is too slight to matter yet
COUNTING_WORK = 120_000  # for the steps of a loop with no backward, once its detail has been seen
SECONDS_A_UNIT = 3e-6  # as the budgets below reckon it
TRACED_STEPS = 4
FORWARD_TRACED_STEPS = 128
PLAIN_LOOP_STEPS = 256  # of a loop that never touches a model
GRAD_ONLY_TRACED_STEPS = 40  # `autograd.grad` is often called many times within one real step

EARLY_STEPS = 32
# The longest gaps between readings, in steps. The stride is one more: odd, to meet every phase of a cycle.
# Growth that begins within two such gaps of the run's end may be missed.
_GAP_WHILE_RISING, _USUAL_GAP, _GAP_WHEN_FAST, _LONGEST_GAP = 14, 30, 126, 510
_LONGEST_GAP_SECONDS, _LONGEST_GAP_SHARE = 2.5, 0.02  # of the steps so far
_SAMPLES_OF_KNOWN_GROWTH = 12  # while the run doubles, roughly
_FAST_STEP_SECONDS, _FAST_STEP_SECONDS_IN_LONG_RUN, _LONG_RUN_STEPS = 0.005, 0.02, 2000
_RISE_BYTES = 16 * 1024

_ESTABLISHING_CENSUSES = 14  # they span about 70 steps
_LONG_QUIET_STEPS = 100
_FIRST_SURPRISE_BYTES = 48 * 1024  # a hundred times the step-to-step noise of a healthy loop
_LARGEST_SURPRISE_BYTES = 256 * 2**20


ROUTINE_CENSUS = Budget(0.2, 0.003)
SUSPICIOUS_CENSUS = Budget(4.0, 0.02)
SMALL_LOOP_CENSUS = Budget(1.2, 0.005)  # of that: one step may have dozens, which must leave some for its own loop
FOLLOW_UP_CENSUS = Budget(0.3, 0.001)
PROMPTED_TRACE = Budget(0.9, 0.005)
REPEATED_TRACE = Budget(0.2, 0.001)  # of something that has been traced before, such as an evaluation
ROUTINE_TRACE = Budget(0.0, 0.001)
STORE_WATCH = Budget(4.5, 0.002)  # a store that comes every hundredth step needs a long look
BRIEF_STORE_WATCH = Budget(0.1, 0.0002)
SAMPLING = Budget(0.1, 0.001)
WORKER_SAMPLING = Budget(0.3, 0.002)
EARLY_SAMPLING = Budget(0.5, 0.005)
FAST_SAMPLING = Budget(0.2, 0.002)  # around a new high, of which a leak has no end
PEAK_READING = Budget(0.1, 0.001)
SMALL_PEAK_READING = Budget(0.02, 0.0001)  # while no device has held much
SMALL_PEAK_COUNT = Budget(0.02, 0.0002)
PEAK_COUNT = Budget(0.3, 0.002)
RARE_PEAK_COUNT = Budget(1.0, 0.005)  # after a large rise
DEEP_PEAK_COUNT = Budget(3.0, 0.1)


class RunClock:
    """The time of which a budget gives a share. A process that sleeps, or waits for a core, earns none."""

    def __init__(self) -> None:
        self._began = time.monotonic(), time.process_time()

    def seconds(self) -> float:
        return min(time.monotonic() - self._began[0], time.process_time() - self._began[1])

    def allows(self, budget: Budget, spent: float) -> bool:
        if not budget.allows(spent, time.monotonic() - self._began[0]):  # which needs no system call
            return False
        return spent <= budget.allowance or budget.allows(spent, self.seconds())


@dataclass(frozen=True)
class CensusPlan:
    """One loop's schedule. Censuses come close together while something grows, and then ever further apart."""

    due: int = 2
    origin: int = 1
    step: int = 0
    level: int = 0  # bytes allocated at the last census
    rate: float = 0.0
    surprise_bytes: int = _FIRST_SURPRISE_BYTES
    surprised: bool = False
    growing: bool = False
    growing_censuses: int = 0  # in a row

    @property
    def is_established(self) -> bool:
        """More censuses would only bring a known growth's size up to date."""
        return self.growing_censuses >= _ESTABLISHING_CENSUSES and not self.surprised

    def is_surprising(self, step: int, floor: int) -> bool:
        """Memory has risen by much more than the growth that is already known."""
        expected = self.level + 1.5 * self.rate * (step - self.step)
        return self.step > 0 and not self.surprised and floor - expected > self.surprise_bytes

    def restarted(self, step: int) -> CensusPlan:
        return replace(self, due=step, origin=step - 1, surprised=True)

    def postponed(self, step: int) -> CensusPlan:
        return replace(self, due=step + 1 + step // 8)

    def after_census(self, step: int, level: int, growing: bool) -> CensusPlan:
        age = step - self.origin
        settled = age >= 3
        # Each surprise makes the next harder to come by, or memory that rises and falls would never stop causing them.
        caution = 1 if not (self.surprised and settled) else 2 if growing or self.growing else 4
        gap = age // 3 if growing else age if settled else 1
        is_flat = settled and abs(level - self.level) < _FIRST_SURPRISE_BYTES
        if self.is_established or ((is_flat or age > _LONG_QUIET_STEPS) and not growing):
            gap *= 3
        return CensusPlan(
            due=step + max(1, gap),
            origin=self.origin,
            step=step,
            level=level,
            rate=max(0.0, (level - self.level) / max(1, step - self.step)) if self.step else 0.0,
            surprise_bytes=min(_LARGEST_SURPRISE_BYTES, self.surprise_bytes * caution),
            surprised=self.surprised and not settled,
            growing=growing,
            growing_censuses=self.growing_censuses + 1 if growing else 0,
        )


def next_sample(step: int, elapsed: float, rise: int, growth_is_known: bool) -> int:
    """The step at which memory is next read. `rise` is since the reading before, unless it is only noise."""
    fast_step = _FAST_STEP_SECONDS if step < _LONG_RUN_STEPS else _FAST_STEP_SECONDS_IN_LONG_RUN
    gap = _GAP_WHEN_FAST if elapsed < fast_step * step else _USUAL_GAP
    if _LONGEST_GAP_SHARE * step > _LONGEST_GAP and _LONGEST_GAP * elapsed < _LONGEST_GAP_SECONDS * step:
        gap = _LONGEST_GAP
    if growth_is_known:  # a heap that leaks is slow to read
        gap = max(gap, step // _SAMPLES_OF_KNOWN_GROWTH)
    elif rise > _RISE_BYTES:
        gap = min(_GAP_WHILE_RISING, step // 48)
    return step + 1 + min(gap, max(0, step - EARLY_STEPS) // 16)
