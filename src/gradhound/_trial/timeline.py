"""A few steps of a trial, operator by operator: what was alive when, and which code was running.

Time is counted in operators. A range of it includes its start and not its end.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

Phase = Literal["forward", "no-graph", "backward", "optimizer"]
Container = Literal["tensor", "dict", "tuple", "list", "namedtuple", "other"]
RESULT, RECEIVER = "<result>", "<receiver>"
TORCH_FUNCTION, CHECKPOINT = "<torch>", "<checkpoint>"  # in place of the classes of what is called


class View(NamedTuple):
    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Life(NamedTuple):
    storage: int  # 0 for a kernel's scratch memory
    birth: int  # -1 if it was there before
    death: int  # one past the window's end if it lives on
    size: int


class Operator(NamedTuple):
    name: str
    phase: Phase
    work: float  # bytes moved, with arithmetic counted as the bytes that take as long
    origin: int = -1  # in backward, when its node was made
    inputs: tuple[View, ...] = ()
    outputs: tuple[View, ...] = ()
    dims: tuple[int, ...] | None = None
    reduction: int = 0  # of a loss: none, mean, sum
    divisor: float | None = None  # if it is known
    is_pointwise: bool = False
    is_random: bool = False
    writes_buffers: bool = False
    has_causal_mask: bool = False


class Leaf(NamedTuple):
    key: str  # as code, such as `["mask"]`
    view: View
    counts: dict[str, float]  # of a small tensor, by code with `{}` for it


class Value(NamedTuple):
    container: Container  # `other` if it also holds something else than tensors
    leaves: tuple[Leaf, ...]


class Place(NamedTuple):
    """A node of the user's source, as `ast` gives it."""

    file: str
    kind: Literal["call", "statement", "turn"]
    line: int
    column: int
    end_line: int
    end_column: int


class Span(NamedTuple):
    """One run of a place. With a `path`, a call of a module inside the one that the place calls."""

    place: Place
    start: int
    end: int
    inputs: dict[str, Value]  # variables, or arguments by their number
    outputs: dict[str, Value]
    path: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()  # of the module or object that is called, with its bases
    writes_state: bool = False  # a module inside it has set an attribute
    is_in_method: bool = False  # the place calls a method, and the path starts at its object


class Window(NamedTuple):
    """From one step of the last optimizer to the next."""

    base: int  # bytes that are alive throughout
    operators: list[Operator]
    lives: list[Life]
    spans: list[Span]


class Loader(NamedTuple):
    batch: int
    length: int | None
    drops_last: bool
    place: Place | None


class Optimizer(NamedTuple):
    name: str
    place: Place | None  # the innermost call of the user's that made it
    steps_all_at_once: bool
    can_fuse: bool
    largest: int  # bytes of one weight


class Timeline(NamedTuple):
    windows: list[Window]
    loaders: list[Loader]  # that feed training
    optimizers: list[Optimizer]
    has_16_bits: bool


def read(folder: Path) -> Timeline | None:
    """Of the process that did the most."""
    files = sorted(folder.glob("*.json"), key=lambda each: each.stat().st_size)
    if not files:
        return None
    windows, loaders, optimizers, has_16_bits = json.loads(files[-1].read_text())
    return Timeline(
        [
            Window(base, [*_operators(ops)], [Life(*e) for e in lives], [*_spans(spans)])
            for base, ops, lives, spans in windows
        ],
        [Loader(batch, length, drops, place and Place(*place)) for batch, length, drops, place in loaders],
        [Optimizer(name, place and Place(*place), *rest) for name, place, *rest in optimizers],
        has_16_bits,
    )


def _view(fields: Any) -> View:
    return View(fields[0], tuple(fields[1]), tuple(fields[2]))


def _operators(rows: Any) -> Iterator[Operator]:
    for name, phase, work, origin, inputs, outputs, dims, *rest in rows:
        views = tuple(map(_view, inputs)), tuple(map(_view, outputs))
        yield Operator(name, phase, work, origin, *views, None if dims is None else tuple(dims), *rest)


def _values(table: Any) -> dict[str, Value]:
    return {
        name: Value(container, tuple(Leaf(key, _view(view), counts) for key, view, counts in leaves))
        for name, (container, leaves) in table.items()
    }


def _spans(rows: Any) -> Iterator[Span]:
    for place, start, end, inputs, outputs, path, classes, *flags in rows:
        yield Span(Place(*place), start, end, _values(inputs), _values(outputs), tuple(path), tuple(classes), *flags)
