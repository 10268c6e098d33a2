"""The same verdict with nothing of the user's code in it, for sharing.

Advice and summaries quote code. So the evidence is stripped and diagnosed again, rather than the wording searched.
A text field that is not named here is emptied, so that a new one cannot leak.
"""

from __future__ import annotations

import builtins
import dataclasses
import re
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any, Literal, get_origin, get_type_hints

from gradhound._capture.evidence import Evidence
from gradhound._capture.records import Blind, End, Library, Operation, Record, Row
from gradhound._diagnose.finding import Diagnosis
from gradhound._diagnose.kinds import KINDS
from gradhound._diagnose.ranks import identity
from gradhound._diagnose.verdict import Verdict, verdict_on
from gradhound._source.installed import PACKAGE_FOLDERS

# Keys join records and are never shown. A file is shown only through `shareable_path`.
_KEPT = frozenset({"key", "loop", "failure", "device", "file", "folder", "torch", "role", "dtype"})
_PATHS = frozenset(
    {"holder", "example", "graph_holder", "in_tuple", "name", "text", "links", "module", "names", "owner", "each"}
)
_COMMON_NAMES = frozenset(
    {"self", "ctx", "weight", "bias", "grad", "grad_fn", "saved_tensors", "_base", "Tensor", "Parameter", "ndarray"}
    | {"list", "tuple", "dict", "set", "deque", "defaultdict", "OrderedDict", "Sequential", "ModuleList", "Linear"}
)
_WORD = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^.\[\](),\s]+""", re.DOTALL)
_ABSOLUTE_PATH = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?[/\\]\S+")
_LEFT_OUT = "some evidence could not be read or diagnosed (the details may name paths, and are left out)"


def without_source(verdict: Verdict) -> Verdict:
    """Variables, attributes and keys become `name1`, `name2` and so on. File names and line numbers stay."""
    return _stripped(verdict, _Stripper())


def both_without_source(one: Verdict, other: Verdict) -> tuple[Verdict, Verdict]:
    """A name gets the same number in both."""
    stripper = _Stripper()
    return _stripped(one, stripper), _stripped(other, stripper)


def _stripped(verdict: Verdict, stripper: _Stripper) -> Verdict:
    stripper.strip(tuple(each.holder for each in verdict.diagnoses), "holder")  # these get the first numbers
    processes = tuple(map(stripper.evidence, verdict.processes))
    again = verdict_on(processes)
    twins = {identity(each): each for each in again.diagnoses}
    diagnoses = []
    for each in verdict.diagnoses:
        bare = replace(stripper.strip(each), kind=each.kind, covers=frozenset())
        twin = twins.get(identity(bare)) or _in_general_words(bare)
        diagnoses.append(replace(twin, severity=each.severity, ranks=each.ranks, library=each.library))
    ours = {blind.what for evidence in verdict.processes for blind in evidence.all(Blind)}
    gaps = [_ABSOLUTE_PATH.sub("a path", gap) if gap in ours else _LEFT_OUT for gap in verdict.not_watched]
    return replace(
        verdict,
        diagnoses=tuple(diagnoses),
        loops=stripper.strip(verdict.loops),
        not_watched=tuple(dict.fromkeys(gaps if processes else verdict.not_watched[:1] and [_LEFT_OUT])),
        command=_program(verdict.command),
        end=stripper.strip(verdict.end),
        processes=processes,
    )


def shareable_path(path: str) -> str:
    """Of an absolute path, only the part inside an installed package, or else the file's name."""
    pure = PureWindowsPath(path)  # it splits at both kinds of slash
    if not pure.anchor and ".." not in pure.parts:
        return path
    packages = [index for index, part in enumerate(pure.parts) if part in PACKAGE_FOLDERS]
    return "/".join(pure.parts[packages[-1] + 1 :]) if packages else f"…/{pure.name}"


def _program(command: tuple[str, ...]) -> tuple[str, ...]:
    """Arguments may be paths, code or secrets."""
    kept = command[:2] if command[:1] == ("-m",) else tuple(PureWindowsPath(each).name for each in command[:1])
    return kept + ("…",) * (len(command) > len(kept))


def _in_general_words(diagnosis: Diagnosis) -> Diagnosis:
    advice = f"see `gradhound explain {diagnosis.kind}`"
    return replace(diagnosis, summary=KINDS[diagnosis.kind].guide.mistake.rstrip("."), advice=advice, evidence=())


class _Stripper:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._choices: dict[type, set[str]] = {}

    def evidence(self, evidence: Evidence) -> Evidence:
        stripped = Evidence()
        stripped.damage = evidence.damage and _LEFT_OUT
        for record in evidence.all(Record):
            stripped.add(self.strip(record))
        return stripped

    def strip(self, value: Any, field: str = "") -> Any:
        if isinstance(value, str):
            return self._text(value, field)
        if isinstance(value, tuple):
            return tuple(self.strip(item, field) for item in value)
        if not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        if isinstance(value, Library):  # a report to its makers is a reason to share the page
            return replace(value, line=self.strip(value.line))
        if isinstance(value, Row) and value.group in ("others", "in-use"):
            return value
        ours = self._fixed_choices(type(value))
        stripped = replace(
            value, **{key: self.strip(item, key) for key, item in vars(value).items() if key not in ours}
        )
        if isinstance(value, Operation) and not value.is_custom:
            return replace(stripped, name=value.name)
        if isinstance(value, End) and (value.detail in vars(builtins) or value.detail == "OutOfMemoryError"):
            return replace(value, detail=value.detail)
        return stripped

    def _fixed_choices(self, kind: type) -> set[str]:
        if kind not in self._choices:
            self._choices[kind] = {name for name, hint in get_type_hints(kind).items() if get_origin(hint) is Literal}
        return self._choices[kind]

    def _text(self, text: str, field: str) -> str:
        if field in _KEPT or (field == "kind" and text in _COMMON_NAMES):
            return text
        if field == "how":  # our own words, or a call of torch's or numpy's on something of the user's
            return text.removesuffix("(...)").rpartition(".")[2] + "(...)" if text.endswith("(...)") else text
        return _WORD.sub(self._stand_in, text) if field in _PATHS else ""

    def _stand_in(self, match: re.Match[str]) -> str:
        word = match[0]
        if word in _COMMON_NAMES or word in ("<", ">", "*") or word.isdecimal():
            return word
        name = f"name{self._numbers.setdefault(word, len(self._numbers) + 1)}"
        return f"'{name}'" if word[0] in "'\"" else name
