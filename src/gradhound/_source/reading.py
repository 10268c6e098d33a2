"""What a program's source may do with a collection, whatever its name there."""

from __future__ import annotations

import functools

from gradhound._source.statements import statements_of

_DRAWING = frozenset({"sample", "choice", "choices", "shuffle", "randrange"})
_RANDOM_INDEX = frozenset({"randint", "randperm", "integers", "permutation", "multinomial"})


@functools.lru_cache(maxsize=64)
def draws_entries(files: tuple[str, ...], name: str) -> bool:
    """As a replay buffer is read."""
    statements = [each for file in files for each in statements_of(file)]
    indexing = (each for each in statements if each.calls & _RANDOM_INDEX)
    return any(each.calls & _DRAWING for each in statements) or any(
        "len" in each.calls or any(name in path.text for path in each.reads) for each in indexing
    )


@functools.lru_cache(maxsize=16)
def calls_any(files: tuple[str, ...], *names: str) -> bool:
    return any(not each.calls.isdisjoint(names) for file in files for each in statements_of(file))
