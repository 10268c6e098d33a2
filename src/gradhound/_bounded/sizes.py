"""Amounts of memory as people write them."""

from __future__ import annotations

import re

_UNITS = {"B": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("KMGT", start=1)
    for suffix, base in (("B", 1000), ("IB", 1024), ("I", 1024), ("", 1024))
}


def parse_budget(budget: int | str) -> int:
    size = 0
    if isinstance(budget, int) and not isinstance(budget, bool):
        size = budget
    elif isinstance(budget, str) and (parts := re.fullmatch(r"\s*(\d+\.?\d*)\s*([A-Z]+)\s*", budget.upper())):
        size = round(float(parts[1]) * _UNITS.get(parts[2], 0))
    if size <= 0:
        raise ValueError(
            f'recompute: budget must be a positive number of bytes or a size such as "6GiB", but got {budget!r}'
        )
    return size


def format_size(size: int) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if size >= _UNITS[unit.upper()]:
            return f"{size / _UNITS[unit.upper()]:.1f} {unit}"
    return f"{size} B"
