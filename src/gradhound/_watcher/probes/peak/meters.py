"""Ways to learn the most that a device has held since the last look."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

from gradhound._capture.records import Phase
from gradhound._source import files
from gradhound._watcher.heap.census import Census
from gradhound._watcher.program.phases import TORCH_FOLDER, phase_on_stack
from gradhound._watcher.runtime import schedule, torch_api
from gradhound._watcher.runtime.allocation_log import AllocationLog
from gradhound._watcher.runtime.allocators import Allocators
from gradhound._watcher.runtime.sites import Site, frames_from, is_ours

LEAST_SAMPLED_BYTES = 16 * 2**20  # below this, Python's own memory hides the tensors'
IDLE_SECONDS = 0.2
# The shortest pause between samples, and the share of the time that they may take.
_FAST, _SLOW, _IDLE = (0.003, 0.02), (0.04, 0.001), (IDLE_SECONDS, 0.001)
_WAKING_SECONDS = 5e-5
_FAST_SECONDS = 1.5  # after a new high
_NEWS = _CLEARLY_OFF = 1.05
_ALIGNMENT = 64  # of all that torch's CPU allocator hands out
_LEAST_FOREIGN_BYTES = 2**16


class Moment(NamedTuple):
    size: int
    phase: Phase
    site: Site
    step: int


class AcceleratorCounters:
    """The allocator's own peak statistic rises exactly when there is a new peak."""

    def __init__(self, allocators: Allocators) -> None:
        self.inexact: set[str] = set()  # the program has reset their statistics, or they have none
        self._allocators = allocators
        self._counters: dict[str, int] = {}
        self.read()  # what came before we began is not this run's

    def read(self) -> dict[str, tuple[int, int]]:
        """The level now, and the most since the last reading."""
        readings = {}
        for device, now in self._allocators.on_accelerators().items():
            counter, before = self._allocators.highest(device), self._counters.get(device, 0)
            if counter is None or counter < before:
                self.inexact.add(device)
            self._counters[device] = counter or 0
            readings[device] = now, max(now, counter or 0) if counter != before else now
        return readings


class HostMeter:
    """Exact with an allocation log. Otherwise it reads malloc's total from the heartbeat's thread, which gets its turn
    while an operator runs, and takes off what the last count found to be no tensor's."""

    def __init__(
        self,
        read: Callable[[], int],
        describe: Callable[[int, Phase | None, FrameType], Moment],
        clock: schedule.RunClock,
    ) -> None:
        self.has_news = False
        self._read, self._describe, self._clock = read, describe, clock
        self._thread = threading.get_ident()
        self._log: AllocationLog | None = None
        self._mapped, self._was_corrected = 0, False
        self.besides_tensors = self._at_start = read()
        self._highs: dict[Phase, Moment] = {}  # with malloc's total
        self._highest, self._fast_until, self._fast_seconds = 0, 0.0, 0.0

    @property
    def is_logged(self) -> bool:
        return self._log is not None and not self._log.has_gaps

    @property
    def is_exact(self) -> bool:
        return self.is_logged and not self._was_corrected

    def start_log(self) -> None:
        with contextlib.suppress(AttributeError, TypeError, ImportError):
            self._log = AllocationLog()

    def close(self) -> None:
        if self._log is not None:
            self._log.close()

    def read(self) -> tuple[int, int] | None:
        """The level now, and the most since the last reading if that is known."""
        if self._log is None or not self.is_logged:
            self._thread = threading.get_ident()
            return self._read() - self.besides_tensors, 0
        high = self._log.read()
        return None if high is None else (self._log.level + self._mapped, high + self._mapped)

    def total_at(self, level: int) -> int:
        """With Python's own memory."""
        return self._read() if self.is_logged else level + self.besides_tensors

    def calibrate(self, total: int, found: int, has_seen_all: bool) -> None:
        """In the middle of a statement, a count misses the results that are on Python's stack."""
        if has_seen_all or total - found < self.besides_tensors:
            self._highest = max(found, self._highest + self.besides_tensors - total + found)
            self.besides_tensors = total - found

    def level_after_count(self, total: int, found: int, mapped: int) -> int:
        if self._log is None or not self.is_logged:
            return total - self.besides_tensors
        # The log misses what other threads allocate and release.
        is_low = found - mapped > _CLEARLY_OFF * self._log.level + 2**20
        if is_low or self._log.level - mapped > _CLEARLY_OFF * (total - self._at_start) + LEAST_SAMPLED_BYTES:
            self._log.level, self._was_corrected = found - mapped, True
        # It has the files that torch itself mapped on this thread, and no others.
        self._mapped = max(0, min(mapped, found - self._log.level))
        return self._log.level + self._mapped

    def take_highs(self) -> list[Moment]:
        highs, self._highs, self.has_news = self._highs, {}, False
        return [each._replace(size=each.size - self.besides_tensors) for each in list(highs.values())]

    def sample(self) -> float:
        """Returns the seconds until the next."""
        began, total = time.thread_time(), self._read()
        level = total - self.besides_tensors
        if level >= max(LEAST_SAMPLED_BYTES, self._highest / 2) and (frame := sys._current_frames().get(self._thread)):
            self._note(total, level, frame)
        is_small = max(level, self._highest) < LEAST_SAMPLED_BYTES
        is_fast = time.monotonic() < self._fast_until and self._clock.allows(schedule.FAST_SAMPLING, self._fast_seconds)
        shortest, share = _FAST if is_fast else _IDLE if is_small else _SLOW
        cost = time.thread_time() - began + _WAKING_SECONDS
        self._fast_seconds += cost * is_fast
        return max(shortest, cost / share)

    def expect_news(self) -> None:
        """A phase begins that has not been seen before."""
        self._fast_until = max(self._fast_until, time.monotonic() + _FAST_SECONDS / 3)

    def _note(self, total: int, level: int, frame: FrameType) -> None:
        if is_ours(frame) or any(each.f_code.co_name == "_find_and_load_unlocked" for each in frames_from(frame)):
            return
        moment = self._describe(total, phase_on_stack(frames_from(frame)), frame)
        # Outside a step it may well be Python's or numpy's memory.
        if frame.f_code.co_filename.startswith(TORCH_FOLDER) or moment.phase not in ("loading", "between-steps"):
            self._highs[moment.phase] = max(moment, self._highs.get(moment.phase, moment), key=lambda each: each.size)
        if level > _NEWS * self._highest:
            self._highest, self.has_news = level, True
            if moment.phase != "loading":
                self._fast_until = time.monotonic() + _FAST_SECONDS


def foreign_storages(census: Census, device: str) -> tuple[int, frozenset[int]]:
    """The bytes that are mapped from files, which count, and the keys of other libraries' buffers, which do not."""
    owned = (each for storages in census.storages.values() for each in storages)
    large = {e.key: e for e in (*owned, *(each.storage for each in census.saved)) if e.size >= _LEAST_FOREIGN_BYTES}
    addresses = [(each, torch_api.foreign_address(each)) for each in large.values() if each.device == device]
    suspects = [(each, address) for each, address in addresses if address]
    mappings = list(_file_mappings()) if suspects else []
    mapped = {each.key: each.size for each, address in suspects if any(address in mapping for mapping in mappings)}
    return sum(mapped.values()), frozenset(
        e.key for e, address in suspects if address % _ALIGNMENT and e.key not in mapped
    )


def _file_mappings() -> Iterator[range]:
    for line in files.read("/proc/self/maps").splitlines():
        with contextlib.suppress(ValueError, IndexError):
            if (fields := line.split())[4] != b"0" and b".so" not in fields[-1]:  # it has an inode
                yield range(*(int(each, 16) for each in fields[0].split(b"-")))
