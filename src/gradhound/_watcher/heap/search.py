"""Searches forwards from the program's variables, so that each object gets the path a person would type."""

from __future__ import annotations

import itertools
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.optim import Optimizer

from gradhound._capture.records import Link
from gradhound._source.statements import self_feeding_names
from gradhound._watcher.heap import sampling
from gradhound._watcher.heap.sampling import Share
from gradhound._watcher.runtime import notebook, passive, references, torch_api
from gradhound._watcher.runtime.frames import MISSING, local_variables, variable
from gradhound._watcher.runtime.references import ATOMS, Hop
from gradhound._watcher.runtime.sites import CodeMap, frames_from, is_ours

MOST_OBJECTS = 60_000
DEEPEST = 500
_OBJECT_BYTES = 64
_FEW_REFERENCES = 10  # several are ours
_LONGEST_PATH = 14
_ROWS = passive.Classes(list, tuple)
_FEW_ROWS, _MOST_CELLS = 256, 32_768
_OUR_MODULES = ("gradhound._watcher", "gradhound._api")


class Root(NamedTuple):
    """A variable, in a form that can be looked up again later."""

    label: str
    name: str
    code: types.CodeType | None = None
    namespace: dict[str, Any] | None = None
    generator: weakref.ref[Any] | None = None  # one that only a `for` statement refers to

    def value(self, frames: list[types.FrameType]) -> object:
        if self.generator is not None:
            return self.generator() or MISSING
        if self.namespace is not None:
            return self.namespace.get(self.name, MISSING)
        return next((variable(frame, self.name) for frame in frames if frame.f_code is self.code), MISSING)


class Route(NamedTuple):
    root: Root
    hops: tuple[Hop, ...]

    def __str__(self) -> str:
        parts = [str(hop) for hop in self.hops]
        if len(parts) > _LONGEST_PATH:
            parts[_LONGEST_PATH // 2 : -_LONGEST_PATH // 2] = [".<...>"]
        return self.root.label + "".join(parts)

    def value(self, frames: list[types.FrameType]) -> object:
        value = self.root.value(frames)
        for hop in self.hops:
            if value is not MISSING:
                value = references.follow(value, hop)
        return value


class Entry:
    """An object that the search reached. `key` names its path, and stays the same from one search to the next."""

    __slots__ = ("depth", "key", "length", "link", "parent", "share", "size", "value", "via", "weight")

    def __init__(self, value: object, parent: Entry | None, via: Root | Hop, share: Share = sampling.WHOLE) -> None:
        self.value: Any = value
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.via = via
        self.link = via
        self.share = share
        self.weight = share.weight
        self.key: int = hash((parent.key, via)) if parent else hash((via[:2], id(via[2])))  # type: ignore[misc]
        self.length = 0.0
        self.size = 0.0

    def lineage(self) -> Iterator[Entry]:
        entry: Entry | None = self
        while entry is not None:
            yield entry
            entry = entry.parent

    def route(self) -> Route:
        *path, root = (entry.via for entry in self.lineage())
        assert isinstance(root, Root)
        return Route(root, tuple(hop for hop in reversed(path) if isinstance(hop, Hop)))

    def links(self) -> tuple[Link, ...]:
        texts = [(each.via.label if isinstance(each.via, Root) else str(each.via), each) for each in self.lineage()]
        links = [Link(text, passive.class_name(each.value)) for text, each in reversed(texts) if text]
        if len(links) > _LONGEST_PATH:
            links[_LONGEST_PATH // 2 : -_LONGEST_PATH // 2] = [Link(".<...>", "")]
        return tuple(links)


def running_frames(innermost: types.FrameType) -> list[types.FrameType]:
    """This thread's frames and then the other threads', each outermost first."""
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    return [frame for top in (innermost, *others) for frame in reversed(list(frames_from(top))) if not is_ours(frame)]


def roots_of(frames: list[types.FrameType], user: CodeMap) -> list[list[tuple[Root, object]]]:
    """Variables in tiers: long-lived before short-lived, and the user's before libraries'."""
    own = [frame for frame in frames if user.has_roots(frame.f_code.co_filename)]
    namespaces = {id(frame.f_globals): ("", frame.f_globals) for frame in own}
    for name in ["__main__", *user.modules()]:
        if type(module := sys.modules.get(name)) is types.ModuleType:
            namespace = vars(module)
            namespaces.setdefault(id(namespace), ("" if name == "__main__" else f"{name}.", namespace))
    running = [global_roots(prefix, namespace) for prefix, namespace in namespaces.values() if not prefix]
    imported = [global_roots(prefix, namespace) for prefix, namespace in namespaces.values() if prefix]
    libraries = [frame for frame in frames if not user.has_roots(frame.f_code.co_filename)]
    history = [(Root(label, name, namespace=space), space.get(name)) for label, name, space in notebook.history()]
    return [*running, *map(_locals, own), *imported, *([each] for each in history), *map(_locals, libraries)]


def global_roots(prefix: str, namespace: dict[str, Any]) -> list[tuple[Root, object]]:
    items = [(name, value) for name, value in list(namespace.items()) if not str(name).startswith("__")]
    if not prefix and notebook.shell() is not None:
        items = [(name, value) for name, value in items if not notebook.is_shells_own(name, value)]
    return [(Root(prefix + name, name, namespace=namespace), value) for name, value in items]


def _locals(frame: types.FrameType) -> list[tuple[Root, object]]:
    return [(Root(name, name, code=frame.f_code), value) for name, value in local_variables(frame)]


class Search:
    """Holds every object that it reached: let go of it before the program runs on."""

    def __init__(self, user: CodeMap, *, whole: bool = False, allowance: int = sampling.ALLOWANCES[0]) -> None:
        self.entries: list[Entry] = []
        self.tensors: list[Entry] = []
        self.arrays: list[Entry] = []
        self.cut_short = self.met_depth = False
        self._user = user
        self._whole = whole
        self._allowance = allowance
        self._seen = set(map(id, notebook.machinery()))
        self._expanded = self._limit = 0
        self._results: dict[int, tuple[Root, object]] = {}  # variables whose tensor has a graph, which wait until last
        self._our_classes: dict[int, bool] = {}

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def extend(self, tiers: list[list[tuple[Root, object]]], *, into_libraries: bool = False) -> Search:
        for tier in tiers:
            self._leave_room()
            for root, value in tier:
                if torch_api.is_tensor(value) and not self._whole and torch_api.node_of(value) is not None:
                    self._results.setdefault(id(value), (root, value))
                elif type(value) not in ATOMS:
                    self._reach(value, None, root, sampling.WHOLE, into_libraries)
            self._expand_new()
        self._leave_room()
        results, self._results = self._results, {}
        for root, value in results.values():
            self._reach(value, None, root, sampling.WHOLE)
        self._expand_new()
        return self

    def _leave_room(self) -> None:
        """A tier gets most of what is left, so that a huge global does not hide the locals."""
        self._limit = sys.maxsize if self._whole else MOST_OBJECTS - (MOST_OBJECTS - len(self.entries)) // 3

    def _expand_new(self) -> None:
        """Optimizers wait until last: theirs is the shortest way to a weight, but its name is its model's."""
        optimizers: list[Entry] = []
        while self._expanded < len(self.entries) or optimizers:
            if self._expanded == len(self.entries):
                self._expand(optimizers.pop(0))
                continue
            entry, self._expanded = self.entries[self._expanded], self._expanded + 1
            if issubclass(type(entry.value), Optimizer):
                optimizers.append(entry)
            else:
                self._expand(entry)

    def _is_left_to_its_variable(self, value: object, via: Root | Hop) -> bool:
        """A variable often just receives what an attribute, closure or generator keeps. But not if it feeds itself."""
        root, _ = self._results[id(value)]
        file = root.code.co_filename if root.code else (root.namespace or {}).get("__file__")
        return via[0] in ("item", "member", "inside") or root.name in self_feeding_names(str(file))

    def _reach(
        self, value: object, parent: Entry | None, via: Root | Hop, share: Share, asked_for: bool = False
    ) -> None:
        if id(value) in self._seen or (not asked_for and self._is_out_of_bounds(value)):
            return
        if id(value) in self._results and self._is_left_to_its_variable(value, via):
            return
        if len(self.entries) >= self._limit:
            self.cut_short = True
            return
        self._seen.add(id(value))
        if parent and parent.parent and _continues_list(parent, via, value):
            entry = Entry(value, parent.parent, Hop("member", id(value)), share)
            entry.link = via
            parent.parent.length += 1
        else:
            entry = Entry(value, parent, via, share)
        self.entries.append(entry)

    def _is_out_of_bounds(self, value: Any) -> bool:
        if not issubclass(type(value), type):
            return type(value) is types.ModuleType or self._is_our_own(type(value))
        module = sys.modules.get(passive.instance_dict(value).get("__module__", ""))
        namespace = passive.instance_dict(module)
        return namespace.get("__name__") != "__main__" and not self._user.has_roots(
            str(namespace.get("__file__") or "<>")
        )

    def _is_our_own(self, kind: type) -> bool:
        """Torch's hook tables lead to the watcher."""
        if id(kind) not in self._our_classes:
            module = passive.instance_dict(kind).get("__module__")
            self._our_classes[id(kind)] = type(module) is str and module.startswith(_OUR_MODULES)
        return self._our_classes[id(kind)]

    def _expand(self, entry: Entry) -> None:
        value = entry.value
        if torch_api.is_tensor(value):
            self.tensors.append(entry)
        elif references.is_array(value):
            self.arrays.append(entry)
        else:
            entry.size = _OBJECT_BYTES * entry.weight
        if self.cut_short and len(self.entries) >= self._limit:  # nothing that it leads to would be taken
            return
        if entry.depth >= DEEPEST and not self._whole:
            self.met_depth = True
            return
        items = references.contents(value)
        if items:
            indexes, share = sampling.choose(len(items), entry.share, None if self._whole else self._allowance)
            entry.size += 8 * len(items) * entry.weight
            scale = len(items) / len(indexes)
            read = items if scale == 1 else [items[index] for index in indexes]
            if (type(value) is list or type(value) is tuple) and ATOMS.has_all(read):  # most of a data set in lists
                entry.length += scale * (len(read) - read.count(None))
                for child in dict(zip(map(id, read), read, strict=True)).values():
                    self._count_atom(entry, child, share)
                return
            if type(value) is list and len(read) > _FEW_ROWS and self._count_rows(entry, read, share):
                entry.length += len(items)
                return
            self._visit(entry, references.item_edges(value, items, indexes), share, scale)
        self._visit(entry, references.other_edges(value), entry.share, 1.0)

    def _count_rows(self, entry: Entry, rows: list[Any], share: Share) -> bool:
        """All at once, if they are lists of plain values, as tokenised texts are."""
        if self._whole or not _ROWS.has_all(rows) or sum(map(len, rows)) > _MOST_CELLS:
            return False
        new = {key: row for key, row in zip(map(id, rows), rows, strict=True) if key not in self._seen}
        cells = list(itertools.chain.from_iterable(new.values()))
        if not ATOMS.has_all(cells):
            return False
        entry.size += (_OBJECT_BYTES * len(new) + 8 * len(cells)) * share.weight
        self._seen.update(new)
        for atom in dict(zip(map(id, cells), cells, strict=True)).values():
            self._count_atom(entry, atom, share)
        return True

    def _visit(self, entry: Entry, edges: Iterator[references.Edge], share: Share, scale: float) -> None:
        for hop, child in edges:
            if child is None:
                continue
            entry.length += scale
            if id(type(child)) not in ATOMS.ids:
                self._reach(child, entry, hop, share)
            else:
                self._count_atom(entry, child, share)

    def _count_atom(self, entry: Entry, atom: object, share: Share) -> None:
        if id(atom) not in self._seen and atom is not None:
            # A small integer or a name is shared, also by the part of a container that is left unread.
            is_shared = sys.getrefcount(atom) > _FEW_REFERENCES
            entry.size += sys.getsizeof(atom) * (1 if is_shared else share.weight)
            self._seen.add(id(atom))


def _continues_list(parent: Entry, via: Root | Hop, value: object) -> bool:
    """`a.previous.previous...` is one collection, however long it gets."""
    return via == parent.link and via[0] == "attribute" and type(value) is type(parent.value)
