"""Takes the reports of marked source, and of modules, and gives the survey its spans."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gradhound._trial.timeline import CHECKPOINT, RECEIVER, RESULT, TORCH_FUNCTION, Span, Value
from gradhound._trial.unbacked.described import value_of
from gradhound._trial.unbacked.ledger import Ledger
from gradhound._trial.unbacked.marks import Mark
from gradhound._trial.unbacked.survey import Survey
from gradhound._watcher.runtime import passive, torch_api
from gradhound._watcher.runtime.frames import variable

T = TypeVar("T")
_MOST_IDLE_RUNS = 50  # with no operator, after which a place is taken to be plain Python
_MOST_ROOTS = 64


@dataclass
class _Open:
    number: int
    start: int
    writes: int
    inputs: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, Value] = field(default_factory=dict)
    callee: weakref.ref[Any] | None = None  # or the object whose method it is
    classes: tuple[str, ...] = ()


class Spans:
    def __init__(self, ledger: Ledger, survey: Survey, marks: list[Mark]) -> None:
        self._ledger, self._survey, self._marks = ledger, survey, marks
        self._open: list[_Open] = []
        self._idle: Counter[int] = Counter()
        self._thread = threading.get_ident()
        self._paths: dict[int, tuple[weakref.ref[Any], dict[int, tuple[str, ...]]]] = {}
        self._writes = 0

    def install(self) -> None:
        call: Any = nn.Module._call_impl
        assign = nn.Module.__setattr__

        @functools.wraps(call)
        def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not self._is_followed():
                return call(module, *args, **kwargs)
            survey, inputs = self._survey, self._values({str(at): e for at, e in enumerate((*args, *kwargs.values()))})
            if not survey.module_depth:
                survey.between_models()
            start, writes = survey.now, self._writes
            survey.module_depth += 1
            try:
                result = call(module, *args, **kwargs)
            finally:
                survey.module_depth -= 1
            site = next((each for each in reversed(self._open) if self._marks[each.number].place.kind == "call"), None)
            if site and survey.now > start >= survey.start and (path := self._path(site, module)):
                place, outputs = self._marks[site.number].place, self._values({RESULT: result})
                survey.spans.append(
                    Span(
                        place,
                        start,
                        survey.now,
                        inputs,
                        outputs,
                        path,
                        _classes(module),
                        self._writes > writes,
                        "<method>" in site.classes,
                    )
                )
            return result

        def set_attribute(module: nn.Module, name: str, value: Any) -> None:
            self._writes += name != "training"
            assign(module, name, value)

        nn.Module._call_impl = call_module  # type: ignore[method-assign, assignment]
        nn.Module.__setattr__ = set_attribute  # type: ignore[method-assign, assignment]

    def _path(self, site: _Open, module: nn.Module) -> tuple[str, ...]:
        if (root := site.callee and site.callee()) is None:
            return ()
        if id(root) not in self._paths or self._paths[id(root)][0]() is not root:
            attributes = getattr(root, "__dict__", {}).items()
            tops = (
                [("", root)] if isinstance(root, nn.Module) else [e for e in attributes if isinstance(e[1], nn.Module)]
            )
            named = (each for prefix, top in reversed(tops) for each in top.named_modules(prefix=prefix))
            if len(self._paths) > _MOST_ROOTS:
                self._paths.clear()
            self._paths[id(root)] = (
                weakref.ref(root),
                {id(each): tuple(name.split(".")) for name, each in named if name},
            )
        return self._paths[id(root)][1].get(id(module), ())

    def _is_followed(self, number: int = -1) -> bool:
        return (
            self._idle[number] < _MOST_IDLE_RUNS
            and threading.get_ident() == self._thread
            and not torch_api.in_backward()
        )

    def _values(self, table: dict[str, object], *, counts: bool = False) -> dict[str, Value]:
        described = ((name, value_of(self._ledger, each, counts=counts)) for name, each in table.items())
        return {name: value for name, value in described if value is not None}

    def _variables(self, frame: FrameType, names: tuple[str, ...], *, counts: bool = False) -> dict[str, Value]:
        return self._values({name: variable(frame, name) for name in names}, counts=counts)

    def statement(self, number: int) -> Any:
        if not self._is_followed(number):
            return contextlib.nullcontext()
        frame, mark, counts = sys._getframe(1), self._marks[number], not self._survey.module_depth
        inputs = self._variables(frame, mark.reads, counts=counts)
        owners = (
            (code, variable(frame, name), key)
            for code, name, key in mark.fields
            if name not in inputs or inputs[name].container == "other"
        )
        inputs |= self._values({code: _field(owner, key) for code, owner, key in owners}, counts=counts)
        self._open.append(_Open(number, self._survey.now, self._writes, inputs))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        while self._marks[(span := self._open.pop()).number].place.kind == "call":  # which an error has left open
            pass
        if kind is None:
            span.outputs |= self._variables(sys._getframe(1), self._marks[span.number].writes)
            self._close(span)

    def returning(self, value: T) -> T:
        if self._is_followed() and self._open:
            self._open[-1].outputs |= self._values({RESULT: value})
        return value

    def callee(self, number: int, function: T) -> T:
        if self._is_followed(number):
            self._open.append(span := _Open(number, self._survey.now, self._writes))
            self._survey.calling = self._marks[number].place
            is_method = type(function) is MethodType
            owner: Any = function.__self__ if is_method else function  # type: ignore[attr-defined]
            if isinstance(owner, Tensor):
                span.inputs = self._values({RECEIVER: owner})
            elif is_method or isinstance(owner, nn.Module):
                span.classes = ("<method>",) * is_method + _classes(owner)
                with contextlib.suppress(TypeError):
                    span.callee = weakref.ref(owner)
            elif owner is checkpoint:
                span.classes = (CHECKPOINT,)
            elif type(owner) in (FunctionType, BuiltinFunctionType) and _package_of(owner) == "torch":
                span.classes = (TORCH_FUNCTION,)
        return function

    def argument(self, number: int, name: str, value: T) -> T:
        if self._is_followed(number) and self._open and (span := self._open[-1]).number == number:
            span.inputs |= self._values({name: value})
            span.start, self._survey.calling = self._survey.now, self._marks[number].place
        return value

    def called(self, number: int, result: T) -> T:
        if self._is_followed() and self._open and self._open[-1].number == number:
            span = self._open.pop()
            span.outputs = self._values({RESULT: result})
            self._close(span)
        return result

    def _close(self, span: _Open) -> None:
        survey, place = self._survey, self._marks[span.number].place
        self._idle[span.number] = 0 if survey.now > span.start else self._idle[span.number] + 1
        has_tensors = place.kind == "statement" and (span.inputs or span.outputs)
        if span.start >= survey.start and (survey.now > span.start or has_tensors):
            facts = (span.inputs, span.outputs, (), span.classes, self._writes > span.writes)
            survey.spans.append(Span(place, span.start, survey.now, *facts))
        if has_tensors:  # it may only make views
            self._idle[span.number] = 0


def _package_of(definition: Any) -> str:
    return str(definition.__module__).partition(".")[0]


def _classes(owner: object) -> tuple[str, ...]:
    return tuple(f"{_package_of(each)}.{each.__name__}" for each in type(owner).__mro__[:-1])


def _field(owner: object, key: str) -> object:
    table = owner if type(owner) is dict else passive.instance_dict(owner)
    value = table.get(key, table.get("_buffers", {}).get(key) if isinstance(owner, nn.Module) else None)
    return value if type(value) is Tensor else None
