"""Decides when memory that no census explains is worth a search of the whole heap."""

from __future__ import annotations

import gc
from collections.abc import Callable

from gradhound._capture.records import Reading, Record, Size
from gradhound._diagnose import thresholds
from gradhound._diagnose.sizes import bookkeeping_bytes, rough_bytes
from gradhound._watcher.clock import Clock, LoopState
from gradhound._watcher.cycles import cycle_key, describe_cycle
from gradhound._watcher.graph import GraphReader
from gradhound._watcher.heap.census import Census
from gradhound._watcher.heap.search import Root
from gradhound._watcher.heap.strays import WideSearch
from gradhound._watcher.sites import Spot, UserCode

_LEAST_RISE = 96 * 1024
_FURTHER_RISE, _FURTHER_RISE_AFTER_NO_NEWS = 1.25, 2.0
_MOST_GLANCES = 16  # each lists every object: a tenth of a second
_MOST_SEARCHES = 5  # each follows every reference: about a second
_MOST_GROUPS = 8


class StrayHunt:
    def __init__(
        self,
        user: UserCode,
        reader: GraphReader,
        clock: Clock,
        last_run: dict[Spot, int],
        emit: Callable[[Record], None],
    ) -> None:
        self.library_roots: list[Root] = []
        self._user = user
        self._reader = reader
        self._clock = clock
        self._last_run = last_run
        self._emit = emit
        self._sizes: dict[str, tuple[Size, ...]] = {}
        self._glances = self._searches = 0
        self._next_rise: dict[int, float] = {}  # by loop
        self._amount: int | None = None

    def follow_up(self, loop: LoopState, census: Census, collector_enabled: bool) -> bool:
        """Returns whether unexplained memory has reached a new height."""
        levels = [
            _unexplained(each) for each in loop.readings if each.allocated.keys() == loop.readings[-1].allocated.keys()
        ]
        rise = levels[-1] - min(levels)
        explained = sum(loop.readings[-1].explained.values()) - min(
            sum(each.explained.values()) for each in loop.readings
        )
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
        search = WideSearch(gc.get_objects(), census, self._user, self._reader)
        earlier, self._amount = self._amount, max(self._amount or 0, search.amount)
        # Some strays are always there, on the interpreter's stack or in a data loader's queue.
        least = max(rise / 2, thresholds.MARKED_BYTES) if earlier is None else _FURTHER_RISE * earlier + _LEAST_RISE / 2
        if search.amount >= least:
            self._search(search, loop, collector_enabled)
        elif earlier is not None and search.amount <= earlier:
            self._next_rise[loop.index] = _FURTHER_RISE_AFTER_NO_NEWS * rise
        return True

    def _search(self, search: WideSearch, loop: LoopState, collector_enabled: bool) -> None:
        self._searches += 1
        groups = sorted(search.run(), key=lambda group: (not group.links, -len(group.tensors)))
        self.library_roots += search.new_roots
        for group in groups[:_MOST_GROUPS]:
            key = cycle_key(group)
            sizes = self._sizes[key] = (*self._sizes.get(key, ()), search.measure(group, loop.steps))
            self._emit(describe_cycle(group, sizes, loop, self._clock, self._user, self._last_run, collector_enabled))

    def _is_measured(self) -> bool:
        """Two looks at a cycle that has piled up give its rate."""
        latest = [sizes[-1] for key, sizes in self._sizes.items() if key and len(sizes) > 1]
        return any(
            each.entries >= thresholds.PILED_CYCLES and rough_bytes(each) >= thresholds.MARKED_BYTES for each in latest
        )


def _unexplained(reading: Reading) -> int:
    return sum(reading.allocated.values()) - sum(reading.explained.values()) - bookkeeping_bytes(reading)
