"""Records tensors that no variable leads to, by a search of the whole heap when no census explains a rise."""

from __future__ import annotations

import gc

from gradhound._capture.records import Reading, Size
from gradhound._diagnose import thresholds
from gradhound._diagnose.growth.sizes import bookkeeping_bytes, rough_bytes
from gradhound._watcher.heap.unreachable import WideSearch
from gradhound._watcher.probe import Probe, Run
from gradhound._watcher.probes.cycles.describe import cycle_key, describe_cycle
from gradhound._watcher.program.censuses import LoopCensus
from gradhound._watcher.program.loops import LoopState

_LEAST_RISE = 96 * 1024
_FURTHER_RISE, _FURTHER_RISE_AFTER_NO_NEWS = 1.25, 2.0
_MOST_GLANCES = 16  # each lists every object: a tenth of a second
_MOST_SEARCHES = 5  # each follows every reference: about a second
_MOST_GROUPS = 8


class Cycles(Probe):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sizes: dict[str, tuple[Size, ...]] = {}
        self._glances = self._searches = 0
        self._next_rise: dict[int, float] = {}  # by loop
        self._amount: int | None = None

    def census_taken(self, taken: LoopCensus) -> bool:
        # A data set built by a comprehension, like a model's intermediate results, has no name until the loop ends.
        loop = taken.loop
        if loop.kind == "layers" or (loop.kind == "plain" and loop.comprehension) or self.run.censuses.too_deep:
            return False
        with self.run.censuses.outside_budget():
            return self._follow_up(taken, loop, loop.memory.readings)

    def _follow_up(self, taken: LoopCensus, loop: LoopState, readings: list[Reading]) -> bool:
        """Returns whether unexplained memory has reached a new height."""
        levels = [_unexplained(each) for each in readings if each.allocated.keys() == readings[-1].allocated.keys()]
        rise = levels[-1] - min(levels)
        explained = sum(readings[-1].explained.values()) - min(sum(each.explained.values()) for each in readings)
        if rise < max(_LEAST_RISE, explained / 2) or levels[-1] < max(levels[:-1]) + _LEAST_RISE / 2:
            return False
        if rise < self._next_rise.get(loop.index, 0):
            return True
        is_first = loop.index not in self._next_rise
        self._next_rise[loop.index] = _FURTHER_RISE * rise
        if is_first:  # one rise is warm-up
            return True
        if self._glances >= _MOST_GLANCES or self._searches >= _MOST_SEARCHES or self._is_measured():
            return True
        self._glances += 1
        search = WideSearch(gc.get_objects(), taken.census, self.run.user, self.run.graph)
        earlier, self._amount = self._amount, max(self._amount or 0, search.amount)
        # Some such tensors are always there, on the interpreter's stack or in a data loader's queue.
        least = max(rise / 2, thresholds.MARKED_BYTES) if earlier is None else _FURTHER_RISE * earlier + _LEAST_RISE / 2
        if search.amount >= max(least, thresholds.NOTABLE_BYTES / 2):
            self._search(search, taken)
        elif earlier is not None and search.amount <= earlier:
            self._next_rise[loop.index] = _FURTHER_RISE_AFTER_NO_NEWS * rise
        return True

    def _search(self, search: WideSearch, taken: LoopCensus) -> None:
        self._searches += 1
        groups = sorted(search.run(), key=lambda group: (not group.links, -len(group.tensors)))
        self.run.censuses.library_roots += search.new_roots
        for group in groups[:_MOST_GROUPS]:
            key = cycle_key(group)
            sizes = self._sizes[key] = (*self._sizes.get(key, ()), search.measure(group, taken.loop.steps))
            self.run.emit(describe_cycle(group, sizes, taken, self.run))

    def _is_measured(self) -> bool:
        """Two looks at a cycle that has piled up give its rate."""
        latest = [sizes[-1] for key, sizes in self._sizes.items() if key and len(sizes) > 1]
        return any(
            each.entries >= thresholds.PILED_CYCLES and rough_bytes(each) >= thresholds.MARKED_BYTES for each in latest
        )


def _unexplained(reading: Reading) -> int:
    return sum(reading.allocated.values()) - sum(reading.explained.values()) - bookkeeping_bytes(reading)
