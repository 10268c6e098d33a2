"""Compares each census with the last one of the same loop, and tracks the holders that grew."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace

import torch

from gradhound._capture.records import Size
from gradhound._watcher.heap.census import Carriers, Census, Measure, Totals
from gradhound._watcher.heap.search import Entry
from gradhound._watcher.probes.growth.holder import GrowingHolder, Shape
from gradhound._watcher.program.censuses import MOST_REMEMBERED_LOOPS
from gradhound._watcher.program.loops import LoopState
from gradhound._watcher.program.optimizers import Optimizers
from gradhound._watcher.runtime import passive, references, torch_api
from gradhound._watcher.runtime.sites import CodeMap, Site

MOST_TRACKS = 48
_MOST_REMEMBERED_ENTRIES = 20_000
_LONGEST_ITEMISED = 64  # a longer container is followed as one holder
_NOTABLE_BYTES = 2048  # a list of losses as floats stays below this
_ENOUGH_NODES = 4000  # past this a known leak's graphs are left alone, to bound our own memory
_ENOUGH_GAINS = 4
_MANY_ITEMS, _ITEM_GAIN_BYTES = 8, 64 * 1024
_NOTHING = Totals()


class History:
    """What one loop's last census saw."""

    def __init__(self) -> None:
        self.step = 0
        self.updates: int | None = None
        self.measures: dict[int, Measure] = {}


class Holders:
    def __init__(self, optimizers: Optimizers, user: CodeMap, too_deep: set[int]) -> None:
        self._user = user
        self._optimizers = optimizers
        self.tracks: dict[tuple[int, int], GrowingHolder] = {}
        self._too_deep = too_deep
        self._histories: OrderedDict[int, History] = OrderedDict()

    def __iter__(self) -> Iterator[GrowingHolder]:
        return iter(list(self.tracks.values()))

    def line_that_fills(self, path: str) -> Site:
        """Of a growing container that the path leads into."""
        around = (each for each in self if each.shape == "collection" and path.startswith(f"{each.route}["))
        return next((site for each in around for site in each.watch.sites()), ())

    def gathers_for_backward(self, loop: LoopState) -> bool:
        return any(each.loop is loop and (each.awaits_backward or each.use) for each in self)

    def history(self, loop: LoopState) -> History:
        history = self._histories.setdefault(loop.index, History())
        self._histories.move_to_end(loop.index)
        if len(self._histories) > MOST_REMEMBERED_LOOPS:
            self._histories.popitem(last=False)
        return history

    def compare(self, loop: LoopState, census: Census) -> list[GrowingHolder]:
        """Returns the tracks that gained."""
        history = self.history(loop)
        measures = dict(_measures(census))
        gained = set()
        for entry, now in measures.items():
            before = history.measures.get(entry.key)
            shape = before and _growth(entry, before, now, census.carriers)
            if before and shape:
                gained.add(entry.key)
                if not any(each.key in gained and references.length(each.value) for each in [*entry.lineage()][1:]):
                    self._start_track(
                        loop, entry, shape, before.size(history.step, history.updates), _is_longer(before, now)
                    )
        tracks = self._extend_tracks(loop, census, measures, gained)
        history.step, history.measures = loop.steps, {entry.key: now for entry, now in measures.items()}
        history.updates = self._optimizers.updates
        return tracks

    def measure_again(self, loop: LoopState, census: Census) -> None:
        """Out of step with the loop, so only holders that are there and have grown are updated."""
        tracks = {track.key: track for track in self if track.loop is loop}
        measures = {entry: measure for entry, measure in _measures(census) if entry.key in tracks}
        members = _members(census, {entry.key: entry for entry in measures})
        history = self.history(loop)
        for entry, now in measures.items():
            before = history.measures.get(entry.key)
            if before and not now.totals.unmeasured and _growth(entry, before, now, census.carriers):
                size = replace(now.size(loop.steps, self._optimizers.updates), gained=True, steps_unseen=True)
                tracks[entry.key].add(size, entry, members[entry.key], census)

    def _start_track(self, loop: LoopState, entry: Entry, shape: Shape, first: Size, longer: bool) -> None:
        known = self.tracks.get((loop.index, entry.key))
        if known and (known.shape == shape or shape == "tensor"):
            return
        if len(self.tracks) >= MOST_TRACKS:
            idle = [key for key, track in self.tracks.items() if track.gains < 2 and not track.sizes[-1].gained]
            if not idle:
                return
            del self.tracks[idle[0]]
        self.tracks[loop.index, entry.key] = GrowingHolder(
            loop, entry, shape, first, longer or shape == "chain", self._user
        )

    def _extend_tracks(
        self, loop: LoopState, census: Census, measures: dict[Entry, Measure], gained: set[int]
    ) -> list[GrowingHolder]:
        tracks = {track.key: track for track in self if track.loop is loop}
        entries = {entry.key: entry for entry in measures if entry.key in tracks}
        members = _members(census, entries)
        for key, track in tracks.items():
            entry = entries.get(key)
            now = measures[entry] if entry else Measure(0, _NOTHING, 0)
            if now.totals.unmeasured and track.gains >= 2:
                self._too_deep.add(key)
                continue
            size = replace(
                now.size(loop.steps, self._optimizers.updates), gained=key in gained, steps_unseen=loop.steps_unseen
            )
            track.add(size, entry, members.get(key, []), census)
            if size.nodes > _ENOUGH_NODES * (1 if size.spent_nodes else 5) and track.gains >= _ENOUGH_GAINS:
                self._too_deep.add(key)
        return [track for key, track in tracks.items() if key in gained]


def _measures(census: Census) -> list[tuple[Entry, Measure]]:
    found: list[tuple[Entry, Measure]] = []
    skipped = set()
    for entry in census.search.entries:
        if entry.parent in skipped:
            skipped.add(entry)
            continue
        totals, length = census.totals.get(entry), references.length(entry.value)
        if _is_optimizer_state(entry):  # it fills lazily, and is bounded by the weights
            skipped.add(entry)
            continue
        if length is not None and length > _LONGEST_ITEMISED:
            skipped.add(entry)
        if len(found) < _MOST_REMEMBERED_ENTRIES and (totals or length is not None):
            found.append((entry, Measure(entry.length, totals or _NOTHING, entry.size, length or 0)))
    return found


def _is_optimizer_state(entry: Entry) -> bool:
    return (
        entry.via[1] == "state" and entry.parent is not None and passive.is_a(entry.parent.value, torch.optim.Optimizer)
    )


def _growth(entry: Entry, before: Measure, now: Measure, carriers: Carriers) -> Shape | None:
    old, new = before.totals, now.totals
    length = references.length(entry.value)
    if entry.key in carriers.known and new.nodes > old.nodes:
        return "chain"
    if torch_api.is_tensor(entry.value) or (length is None and references.is_array(entry.value)):
        grown = sum(new.own.values()) + new.arrays > sum(old.own.values()) + old.arrays > 0
        return "tensor" if grown and not entry.length else None
    has_room = bool(length) or now.length > before.length  # an object's attributes come and go with their aliases
    if has_room and (new.tensor_entries > old.tensor_entries or new.graph_entries > old.graph_entries):
        return "collection"
    host_gain = new.arrays + now.objects - old.arrays - before.objects
    host_gain += sum(new.own.values()) - sum(old.own.values()) if not new.tensors else 0  # behind numpy views
    if now.length > before.length and (host_gain > _NOTABLE_BYTES or entry.via[1] in torch_api.HOOK_TABLES):
        return "collection"
    # Each of many items may gain something once, as the members of an ensemble do.
    if (
        (length or 0) >= _MANY_ITEMS
        and not new.graph_tensors
        and now.length == before.length
        and not _is_of_weights(entry)
    ):
        is_larger = sum(new.own.values()) - sum(old.own.values()) > _ITEM_GAIN_BYTES
        if new.tensors > old.tensors and is_larger:
            return "collection"
    if length is not None and length > _LONGEST_ITEMISED and now.length == before.length:
        return (
            "collection" if new.tensors > old.tensors or new.nodes > old.nodes or host_gain > _NOTABLE_BYTES else None
        )
    return None


def _is_of_weights(entry: Entry) -> bool:
    """An optimizer's group or its list, in which gradients come and go."""
    return entry.via[1] == "params" or (type(entry.value) is dict and "params" in entry.value)


def _is_longer(before: Measure, now: Measure) -> bool:
    return now.slots > before.slots if now.slots else now.length > before.length


def _members(census: Census, holders: dict[int, Entry]) -> dict[int, list[Entry]]:
    members: dict[int, list[Entry]] = {key: [] for key in holders}
    under: dict[Entry | None, tuple[int, ...]] = {}
    for entry in census.search.entries if holders else ():
        keys = under.get(entry.parent, ()) + ((entry.key,) if holders.get(entry.key) is entry else ())
        if keys:
            under[entry] = keys
            for key in keys:
                members[key].append(entry)
    return members
