"""The bytes behind a census's figures."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from gradhound._capture.records import Reading, Size
from gradhound._diagnose import thresholds


def tensor_bytes(size: Size) -> Counter[str]:
    return Counter(size.own) + Counter(size.saved)


def bookkeeping_bytes(reading: Reading) -> int:
    return reading.nodes * thresholds.NODE_BYTES + reading.tensors * thresholds.TENSOR_BYTES


def rough_bytes(size: Size) -> int:
    tensors = sum(size.own.values()) + sum(size.saved.values())
    return tensors + size.arrays + size.objects + size.nodes * thresholds.NODE_BYTES


def runs_of_growth(sizes: Sequence[Size]) -> list[tuple[Size, ...]]:
    """Newest first. One ends where the holder shrinks, or has none of its old contents."""
    runs = [[sizes[0]]]
    for before, now in itertools.pairwise(sizes):
        if now.continues and rough_bytes(now) >= 0.9 * rough_bytes(before):
            runs[-1].append(now)
        else:
            runs.append([now])
    return [tuple(run) for run in reversed(runs)]
