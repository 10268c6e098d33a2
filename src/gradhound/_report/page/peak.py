"""Ties what the peak is made of to the findings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, get_args

from gradhound._capture.evidence import Evidence
from gradhound._capture.records import Holding, Level, Loop, Peak, Phase, Record, UnusedGradients
from gradhound._diagnose.curves import Burst, burst_above
from gradhound._diagnose.peak import GRADIENTS, SAVED, Breakdown, Part, breakdowns
from gradhound._diagnose.ranks import Rank

_MOST_DEVICES = 8


class Column(NamedTuple):
    label: str
    size: int
    height: float
    is_peak: bool


@dataclass(frozen=True)
class Table:
    peak: Breakdown
    widest: int  # the size that fills a bar
    findings: dict[str, int]  # their numbers, by holder
    owners: dict[str, int]  # the finding that holds most of a part, by the part's label
    exceeded_by: Burst | None
    course: list[tuple[str, list[Column]]]  # by phase


def tables_for(rank: Rank) -> list[Table]:
    findings = {
        record.holder: number
        for number, each in reversed(rank.findings.items())
        for record in each.records
        if isinstance(record, Holding) and record.shape == "collection"
    }
    return [
        Table(
            peak,
            max((part.size for part in peak.tensors), default=1),
            findings,
            {part.label: number for part in peak.tensors if (number := _owner(part, peak, rank))},
            burst_above(peak.in_tensors, peak.device, rank.findings),
            _course(peak, rank.evidence),
        )
        for peak in breakdowns(rank.evidence)[:_MOST_DEVICES]
    ]


def _course(peak: Breakdown, evidence: Evidence) -> list[tuple[str, list[Column]]]:
    levels = list(peak.course)
    if peak.at_death and peak.phase != "unknown":
        before = evidence.get(Peak, peak.device)
        earlier = before.course if before else ()
        blocks = levels if peak.phase == "forward" else [each for each in earlier if each.module]
        levels = [*blocks, *(each for each in earlier if not each.module and each.phase != peak.phase)]
        levels = sorted([*levels, Level(peak.phase, peak.size)], key=lambda each: get_args(Phase).index(each.phase))
    top = max((each.size for each in levels), default=0)
    phases: dict[str, list[Column]] = {}
    for level in levels if len(levels) > 1 and top > 0 else ():
        name = "other steps" if level.phase == "unknown" else level.phase.replace("-", " ")
        is_peak = level.phase == peak.phase and not level.module
        label = f"after {level.module}" if level.module else f"the most in {name}"
        phases.setdefault(name, []).append(Column(label, level.size, level.size / top, is_peak))
    return list(phases.items())


def _owner(part: Part, peak: Breakdown, rank: Rank) -> int | None:
    for number, diagnosis in rank.findings.items():
        if sum(_held(record, part, peak, rank.evidence) for record in diagnosis.records) > part.size / 2:
            return number
    return None


def _held(record: Record, part: Part, peak: Breakdown, evidence: Evidence) -> int:
    """What a record is known to have had of a part when the peak was counted."""
    if isinstance(record, UnusedGradients) and part.label == GRADIENTS:
        size = record.size.get(peak.device, 0)
        return size if size <= part.size else 0  # otherwise they had been cleared
    if not isinstance(record, Holding) or part.label != SAVED:
        return 0
    loop = evidence.get(Loop, record.loop)
    if peak.at_death or _is_still_held(record, part, peak) or (loop and loop.stack[-1:] == (peak.line,)):
        sizes = [size for size in record.sizes if peak.at_death or size.step <= peak.step]
        return sizes[-1].saved.get(peak.device, 0) if sizes else 0
    return record.use.saved.get(peak.device, 0) if record.use and record.use.stack[-1:] == (peak.line,) else 0


def _is_still_held(record: Holding, saved: Part, peak: Breakdown) -> bool:
    """It may have been emptied since its last census, so the lines that saved the peak's tensors decide."""
    placed = [each.row for each in saved.items if each.row.stack and record.built_by]
    own = sum(row.size for row in placed if row.stack[-1] in record.built_by)
    others = sum(row.size for row in placed) - own
    is_in_step = peak.phase in ("forward", "backward", "optimizer")
    return record.use is None and (others <= saved.size / 2 if is_in_step else own > saved.size / 2)
