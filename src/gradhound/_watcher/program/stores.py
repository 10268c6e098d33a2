"""Finds the line that stores into a holder: by watching it line by line, or failing that from the source."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable
from types import FrameType

from torch import Tensor
from torch.nn import Parameter

from gradhound._source.statements import Path, Statement, statements_with
from gradhound._watcher.heap.search import Route
from gradhound._watcher.runtime import passive, references, torch_api
from gradhound._watcher.runtime.frames import MISSING
from gradhound._watcher.runtime.sites import Site

_ENOUGH_STORES = 2
_NUMBERS = passive.Classes(int, float, bool, type(None))  # writing one of these into a slot keeps nothing
_NEVER_GROWING = passive.Classes(str, bytes, Tensor, Parameter)
_LONGEST_COMPARED = 200_000
_LONGEST_NESTED = 2000


class StoreWatch:
    """Looks the holder up afresh after each line, so it keeps nothing alive."""

    def __init__(self, route: Route, by_length: bool) -> None:
        self.route = route
        self.seen: Counter[Site] = Counter()
        self.rebinding: set[Site] = set()
        self.is_long = False  # the growth matters, so a rare store is waited for
        self.is_overdue = False  # at the holder's pace, it should have been stored into by now
        self.work = 0  # of the trace, since the holder last gained
        self._by_length = by_length
        self._state: tuple[int, int] | None = None

    @property
    def satisfied(self) -> bool:
        return max(self.seen.values(), default=0) >= _ENOUGH_STORES

    def sites(self) -> list[Site]:
        """Most frequent first. Binding a new tensor says more than writing into the old one."""
        return sorted(self.seen, key=lambda site: (site not in self.rebinding, -self.seen[site]))

    def note(self, site: Site) -> None:
        self.seen[site] += 1

    def forget_state(self) -> None:
        self._state = None

    def check(self, site: Site, frames: list[FrameType]) -> int:
        """Notes whether the code that just ran at `site` stored. Returns the work that this took."""
        value, before = self.route.value(frames), self._state
        self._state = now = None if value is MISSING else self._fingerprint(value)
        if before is not None and now is not None and now != before and site and self._is_store(value, before, now):
            site = _without_setters(site)
            self.seen[site] += 1
            if now[0] != before[0]:
                self.rebinding.add(site)
        return 10 if self._by_length else 10 + _work(references.length(value) or 0)

    def _fingerprint(self, value: object) -> tuple[int, int]:
        if torch_api.is_tensor(value):
            return id(value), torch_api.version(value)
        size = references.length(value)
        if size is None:
            return id(value), len(gc.get_referents(value)) + len(passive.instance_dict(value))
        if self._by_length or size > _LONGEST_COMPARED:
            return id(value), size
        items = _NUMBERS.others(references.contents(value) or [])
        nested = _inside(items) if size <= _LONGEST_NESTED else 0
        return id(value), sum(map(id, items)) + nested

    def _is_store(self, value: object, before: tuple[int, int], now: tuple[int, int]) -> bool:
        if references.length(value) is None:
            is_cut = torch_api.is_tensor(value) and self._by_length and torch_api.node_of(value) is None
            return not is_cut
        return now[1] > before[1] if self._by_length else now[0] == before[0]


def _without_setters(site: Site) -> Site:
    """A class's `__setattr__` stores whatever it is given. The line to change is the assignment that called it."""
    while len(site) > 1 and site[-1][2].endswith(("__setattr__", "__setitem__")):
        site = site[:-1]
    return site


def _work(items: int) -> int:
    return 4 * items if items <= _LONGEST_NESTED else items // 10


def _inside(items: list[object]) -> int:
    """Changes when an item grows, or gets a new tensor as an attribute."""
    items = _NEVER_GROWING.others(items)
    lengths = list(map(references.length, items))
    objects = [
        item for item, size in zip(items, lengths, strict=True) if size is None and not torch_api.is_tensor(item)
    ]
    values = [value for each in objects for value in (*passive.instance_dict(each).values(), *gc.get_referents(each))]
    return sum(filter(None, lengths)) + sum(map(id, filter(torch_api.is_tensor, values)))


def last_name(route: Route) -> str:
    names = [str(hop.key) for hop in route.hops if hop.kind in ("attribute", "local", "closure", "default")]
    return names[-1] if names else route.root.name


def ends_in(path: Path, name: str) -> bool:
    names = [path.name, *(str(step.key) for step in path.steps if step.kind == "attribute")]
    return names[-1] == name


def writes_to(statement: Statement | None, name: str) -> bool:
    return statement is not None and any(ends_in(path, name) for path in (*statement.fills, *statement.assigns))


def sites_in_source(
    name: str, files: Iterable[str], *, rebinding: bool = False, as_attribute: bool = False
) -> list[Site]:
    """The statements that fill something of this name, or that assign it a computed value."""
    found: list[Site] = []
    for file in files:
        for statement in statements_with(name, file):
            paths = statement.fills + (
                statement.assigns if (rebinding and statement.reads) or statement.feeds_itself else ()
            )
            if any(ends_in(path, name) and (path.steps or not as_attribute) for path in paths):
                found.append(((file, statement.first, ""),))
    return found
