"""A call, or some statements, for a few rows at a time. What comes after them still sees all rows."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradhound._fit import writing
from gradhound._fit.cure import Cure, Edit, Lines, in_parts
from gradhound._fit.cures.checkpoints import is_stateless
from gradhound._fit.outline import Outline, outlines
from gradhound._fit.program import Program, Run
from gradhound._fit.rows import Total
from gradhound._fit.splitting import Splitting, splittings
from gradhound._fix.candidate import Change
from gradhound._fix.code import Code
from gradhound._source import syntax
from gradhound._trial.timeline import CHECKPOINT, RESULT


class _Chunked(NamedTuple):
    splitting: Splitting
    results: int
    dim: int | None  # along which the results are joined. None if they are added up
    is_mean: bool
    has_graph: bool


def cures(program: Program) -> Iterator[Cure]:
    for code, call, runs in program.sites():
        if CHECKPOINT in runs[0].span.classes:  # its first argument is no batch
            continue
        if not syntax.is_path(call.func) or (
            "torch.DistributedDataParallel" in runs[0].span.classes and _has_graph(runs)
        ):
            continue
        names = [str(at) for at in range(len(call.args) + len(call.keywords))]
        if chunked := _chunked(runs, names, [RESULT]):
            edit = functools.partial(_for_call, code, call, chunked)
            yield _cure(program, chunked, writing.lines_of(code, "expression", call), edit, 0)
    for outline, runs in outlines(program):
        if chunked := _chunked(runs, outline.splittable, outline.outputs):
            lines = writing.lines_of(outline.code, "statements", *outline.statements)
            yield _cure(
                program, chunked, lines, functools.partial(_for_statements, outline, chunked), len(outline.statements)
            )


def _has_graph(runs: Sequence[Run]) -> bool:
    return any(run.memory.backward_of(run.during) for run in runs)


def _chunked(runs: Sequence[Run], inputs: Sequence[str], outputs: Sequence[str]) -> _Chunked | None:
    if not all(run.memory.can_replay(run.during) and set(outputs) <= run.outputs.keys() for run in runs):
        return None
    containers = [runs[0].outputs[each].container for each in outputs]
    if (containers != ["tuple"] and set(containers) != {"tensor"}) or not is_stateless(runs):
        return None
    for splitting in splittings(runs, inputs):
        views = [
            (split, leaf.view)
            for run, split in splitting.splits
            for name in outputs
            for leaf in run.outputs[name].leaves
        ]
        dims, fates = {split.dim_of(view) for split, view in views}, {split.fate(view) for split, view in views}
        results = len(views) // len(splitting.splits)
        if len(dims) == 1 and None not in dims and (results > 1) == (containers != ["tensor"]):
            return _Chunked(splitting, results, dims.pop(), False, _has_graph(runs))
        if containers == ["tensor"] and fates in ({Total("sum")}, {Total("mean")}):
            return _Chunked(splitting, 1, None, Total("mean") in fates, _has_graph(runs))
    return None


def _cure(program: Program, chunked: _Chunked, lines: Lines, edit: Callable[[int], Edit], statements: int) -> Cure:
    effects = program.no_effects()
    for run, split in chunked.splitting.splits:
        run.memory.shrink(effects[run.window], run.during, split.parts, run.results)
        run.memory.recompute(effects[run.window], run.during, run.results)
    strengths, redraws = in_parts(chunked.splitting.rows), chunked.splitting.redraws
    doubt = 2 + min(2, statements) + any(chunked.splitting.dims.values())
    return Cure("chunks", lines, effects, edit, strengths, doubt=doubt, redraws_dropout=redraws)


def _joined(
    code: Code, chunked: _Chunked, function: str, arguments: list[str], parts: dict[str, tuple[str, str]], size: int
) -> tuple[str, list[Change]]:
    """`parts` has the variable for a part of each split input, and the input's code."""
    splitting, changes = chunked.splitting, [writing.importing(code, "import torch")] * (chunked.dim is not None)
    call = f"{function}({', '.join(arguments)})"
    if chunked.has_graph:
        checkpoint, change = writing.from_checkpoint(code)
        call, changes = f"{checkpoint}({', '.join([function, *arguments])}, use_reentrant=False)", [*changes, change]
    pieces = [
        writing.pieces_of(parts[name][1], splitting.values[name], dim, size) for name, dim in splitting.dims.items()
    ]
    loop = writing.for_each([parts[name][0] for name in splitting.dims], pieces)
    if chunked.dim is None:
        name, dim = next(iter(splitting.dims.items()))
        part, whole = (
            f"{syntax.operand(each)}{splitting.values[name].leaves[0].key}.size({dim})" for each in parts[name]
        )
        return f"sum({call}{f' * {part} / {whole}' * chunked.is_mean} {loop})", changes
    along = f", dim={chunked.dim}" * bool(chunked.dim)
    if chunked.results == 1:
        return f"torch.cat([{call} {loop}]{along})", changes
    return f"tuple(torch.cat(pieces{along}) for pieces in zip(*[{call} {loop}]))", changes


def _title(what: str, chunked: _Chunked, size: int) -> str:
    return (
        f"{what} on {size} of the {chunked.splitting.rows} rows at a time"
        + ", and again in backward" * chunked.has_graph
    )


def _for_call(code: Code, call: ast.Call, chunked: _Chunked, size: int) -> Edit:
    arguments, parts, dims = [], {}, chunked.splitting.dims
    for at, (holder, value) in enumerate(zip((*call.args, *call.keywords), syntax.arguments(call), strict=True)):
        source = code.source(value)
        if str(at) in dims:
            wanted = "part" if len(dims) == 1 else f"{value.id}_part" if isinstance(value, ast.Name) else f"part_{at}"
            parts[str(at)] = code.unused_name(wanted, call), source
        prefix = (
            (f"{holder.arg}=" if holder.arg else "**")
            if isinstance(holder, ast.keyword)
            else "*" * (holder is not value)
        )
        arguments.append(prefix + parts.get(str(at), (source,))[0])
    joined, changes = _joined(code, chunked, code.source(call.func), arguments, parts, size)
    return Edit(
        _title(f"run `{code.excerpt(call.func)}`", chunked, size),
        [writing.replacing_call(code, call, joined), *changes],
    )


def _for_statements(outline: Outline, chunked: _Chunked, size: int) -> Edit:
    code, dims, name = outline.code, chunked.splitting.dims, outline.function_name()
    parameters = [each for each in outline.splittable if each in dims or each in outline.rebound]
    parts = {each: (outline.name_for(each, "_part"), each) for each in dims}
    arguments = [parts[each][0] if each in dims else each for each in parameters]
    joined, changes = _joined(code, chunked, name, arguments, parts, size)
    new = outline.function(name, parameters) + outline.assigning(
        writing.folded(joined, outline.statements[0].col_offset + 12, "")
    )
    what = "compute " + ("the result" if outline.outputs == [RESULT] else f"`{', '.join(outline.outputs)}`")
    return Edit(_title(what, chunked, size), [writing.replacing(code, outline.statements, new), *changes])
