"""Activations that are dropped and computed again in backward, or kept on the host."""

from __future__ import annotations

import ast
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gradhound._capture.records import HOST
from gradhound._fit import writing
from gradhound._fit.cure import Cure, Edit, Lines
from gradhound._fit.cures import trainers
from gradhound._fit.outline import Outline, names_written, outlines
from gradhound._fit.program import Program, Run, Site
from gradhound._fix.code import Code
from gradhound._source import syntax
from gradhound._trial.timeline import CHECKPOINT, TORCH_FUNCTION

_WRAPPERS = {"torch.DistributedDataParallel", "torch.FSDPModule", "torch.FullyShardedDataParallel"}
_HAS_OWN_SWITCH = "transformers.GradientCheckpointingLayer"
_MOVING_SLOWDOWN = 1.0
Pattern = tuple[str, ...]


def cures(program: Program) -> Iterator[Cure]:
    for site in program.sites():
        yield from _of_call(program, site)
    for site in program.sites("module"):
        if syntax.is_path(site.call.func):
            yield from _of_members(program, site)
    for code, statement in program.statements():
        if isinstance(statement, ast.For):
            yield from _of_networks(program, code, statement)
    for outline, runs in outlines(program):
        if can_recompute(runs) and is_stateless(runs):
            lines = writing.lines_of(outline.code, "statements", *outline.statements)
            yield recomputing(
                program,
                "checkpoint",
                runs,
                lines,
                functools.partial(_statements, outline),
                doubt=2 + len(outline.statements) // 2,
            )


def is_stateless(runs: Sequence[Run]) -> bool:
    """torch's checkpoint would update BatchNorm's statistics twice."""
    norms = (each for run in runs for each in run.memory.during(run.during) if each.writes_buffers)
    return not any(run.span.writes_state or run.memory.overwritten(run.during) for run in runs) and not any(
        each.inputs[0].shape[0] > 1 for each in norms
    )


def can_recompute(runs: Sequence[Run]) -> bool:
    with_graph = [run for run in runs if run.memory.backward_of(run.during)]
    return bool(with_graph) and all(
        e.memory.can_replay(e.during) and _WRAPPERS.isdisjoint(e.span.classes) for e in with_graph
    )


def recomputing(
    program: Program,
    sort: str,
    runs: Sequence[Run],
    lines: Lines,
    edit: Callable[[int], Edit],
    *,
    doubt: int = 0,
    is_stock: bool = True,
) -> Cure:
    effects = program.no_effects()
    for run in runs:
        if run.memory.backward_of(run.during):
            run.memory.recompute(effects[run.window], run.during, run.results)
    return Cure(sort, lines, effects, edit, doubt=doubt, is_stock=is_stock)


def _of_call(program: Program, site: Site) -> Iterator[Cure]:
    code, call, runs = site
    classes, statement = runs[0].span.classes, code.statement_of(call)
    if not can_recompute(runs) or not runs[0].outputs or TORCH_FUNCTION in classes or CHECKPOINT in classes:
        return
    is_module = "torch.Module" in classes and "<method>" not in classes
    if is_stateless(runs):
        yield recomputing(
            program,
            "checkpoint",
            runs,
            writing.lines_of(code, "expression", call),
            functools.partial(_call, code, call),
        )
    elif is_module and syntax.is_path(call.func):
        edit = functools.partial(_modules, code, statement, f"[{code.source(call.func)}]")
        yield recomputing(
            program, "checkpointed", runs, writing.lines_of(code, "block", statement), edit, is_stock=False
        )
    if is_module and classes[0] == "torch.Sequential" and syntax.is_path(call.func):
        yield from _of_sequential(program, site)
    if program.answer.peak.device != HOST and is_module:
        cure = recomputing(
            program,
            "move",
            runs,
            writing.lines_of(code, "block", statement),
            functools.partial(_on_host, code, statement),
        )
        for effect, memory in zip(cure.effects, program.memories, strict=True):
            effect.gaps = [
                (at, min(start, memory.lives[at].birth + 2), max(end, memory.lives[at].death - 2))
                for at, start, end in effect.gaps
            ]
            effect.work, effect.copies = 0, []
        yield replace(cure, slowdown=_MOVING_SLOWDOWN)


def _of_networks(program: Program, code: Code, loop: ast.For) -> Iterator[Cure]:
    """A loop that calls several networks for one backward. A method stands for the modules that it calls."""
    calls, written = set(code.all(ast.Call, loop)), names_written([loop])
    sites = [
        each
        for each in program.sites()
        if syntax.is_path(each.call.func) and "torch.Module" in each.runs[0].span.classes
    ]
    found: dict[str, list[Run]] = defaultdict(list)
    for _, call, runs in (e for e in sites if e.call in calls and syntax.root_name(e.call.func) not in written):
        if "<method>" not in runs[0].span.classes:
            found[code.source(call.func)] += runs
            continue
        for inner in (e for e in sites if e.call is not call and syntax.root_name(e.call.func) == "self"):
            name = writing.root_of(code, call, True) + inner.code.source(inner.call.func).removeprefix("self")
            is_direct = getattr(inner.code.scope_of(inner.call), "name", "") == syntax.called_name(call)
            if is_direct and "<method>" not in inner.runs[0].span.classes:
                found[name] += [
                    e for e in inner.runs if any(e.window == r.window and e.during.start in r.during for r in runs)
                ]
    found = {name: runs for name, runs in found.items() if can_recompute(runs)}
    if len(found) > 1:
        edit = functools.partial(_modules, code, loop, f"[{', '.join(found)}]")
        runs = [each for own in found.values() for each in own]
        yield recomputing(program, "networks", runs, writing.lines_of(code, "block", loop), edit, is_stock=False)


def _of_sequential(program: Program, site: Site) -> Iterator[Cure]:
    code, call, runs = site
    members = [
        each for each in program.runs_of(call, "module") if len(each.span.path) == 1 and each.span.path[0].isdecimal()
    ]
    length = 1 + max((int(each.span.path[0]) for each in members), default=0)
    for size in range(2, min(length // 2, 2 * math.isqrt(length) + 2) + 1):
        segments = []
        for run in runs:
            own = (each for each in members if each.window == run.window and each.during.start in run.during)
            for _, group in itertools.groupby(own, key=lambda each: int(each.span.path[0]) // size):
                first, *rest = group
                last = (first, *rest)[-1]
                segments.append(last._replace(during=range(first.during.start, last.during.stop)))
        if can_recompute(segments):
            lines, edit = (
                writing.lines_of(code, "statements", code.statement_of(call)),
                functools.partial(_segments, code, call, size),
            )
            yield recomputing(program, f"segments of {size}", segments, lines, edit, doubt=1, is_stock=False)


def _of_members(program: Program, site: Site) -> Iterator[Cure]:
    """Modules inside the one that is called, in a list or of one class."""
    code, call, runs = site
    by_pattern: dict[Pattern, list[Run]] = defaultdict(list)
    for run in runs:
        by_pattern[tuple("*" if each.isdecimal() else each for each in run.span.path)].append(run)
    by_class: dict[tuple[int, frozenset[str]], list[Pattern]] = defaultdict(list)
    for pattern, own in by_pattern.items():
        by_class[len(pattern), frozenset(each.span.classes[0] for each in own)].append(pattern)
    statement, root = code.statement_of(call), writing.root_of(code, call, runs[0].span.is_in_method)
    for patterns in by_class.values():
        own = [run for each in patterns for run in by_pattern[each]]
        if not (program.is_material(own) and can_recompute(own) and own[0].outputs):
            continue
        lines, settings = writing.lines_of(code, "block", statement), trainers.Settings.find(program)
        if _HAS_OWN_SWITCH not in own[0].span.classes:
            modules = _members(root, patterns)
            is_sequential = any("torch.Sequential" in e.span.classes for e in (*program.runs_of(call, "call"), *runs))
            modules = f"list({modules})" if is_sequential and modules[0] not in "[(" else modules
            edit = functools.partial(_modules, code, statement, modules)
            yield recomputing(program, f"checkpointed {modules}", own, lines, edit, is_stock=False)
            continue
        # The switch is for all of a model's layers.
        own = [run for run in runs if _HAS_OWN_SWITCH in run.span.classes]
        if trainers.trainer_of(program) == "transformers" and settings:
            yield recomputing(program, "switch", own, settings.lines, functools.partial(_trainers_switch, settings))
        else:
            owners = (
                e.span.path
                for e in runs
                if "transformers.PreTrainedModel" in e.span.classes
                and own[0].span.path[: len(e.span.path)] == e.span.path
            )
            is_own = any("transformers.PreTrainedModel" in each.span.classes for each in program.runs_of(call, "call"))
            model = root if is_own else writing.member(root, min(owners, key=len, default=()))
            yield recomputing(program, "switch", own, lines, functools.partial(_models_switch, code, statement, model))


def _members(root: str, patterns: list[Pattern]) -> str:
    def each_of(pattern: Pattern) -> str:
        lists = [at for at, each in enumerate(pattern) if each == "*"]
        if not lists:
            return writing.member(root, pattern)
        if lists == [len(pattern) - 1]:
            return "*" + writing.member(root, pattern[:-1])
        name, loops, start = root, [], 0
        for depth, at in enumerate(lists):
            inner = "block" if at == lists[-1] else f"group{depth or ''}"
            loops.append(f"for {inner} in {writing.member(name, pattern[start:at])}")
            name, start = inner, at + 1
        return f"*({writing.member(name, pattern[start:])} {' '.join(loops)})"

    parts = list(map(each_of, patterns))
    return parts[0][1:] if len(parts) == 1 and parts[0][0] == "*" else f"[{', '.join(parts)}]"


def _call(code: Code, call: ast.Call, _: int) -> Edit:
    checkpoint, importing = writing.from_checkpoint(code)
    arguments = [code.source(each) for each in (call.func, *call.args, *call.keywords)]
    arguments[1:] = [
        f"({e})" if isinstance(node, ast.GeneratorExp) else e
        for e, node in zip(arguments[1:], (*call.args, *call.keywords), strict=True)
    ]
    new = f"{checkpoint}({', '.join(arguments)}, use_reentrant=False)"
    return Edit(
        f"recompute `{code.excerpt(call.func)}` in backward", [writing.replacing_call(code, call, new), importing]
    )


def _statements(outline: Outline, _: int) -> Edit:
    code, name, parameters = outline.code, outline.function_name(), outline.rebound
    checkpoint, importing = writing.from_checkpoint(code)
    new = outline.function(name, parameters) + outline.assigning(
        f"{checkpoint}({', '.join([name, *parameters])}, use_reentrant=False)"
    )
    more = " and what follows" * (len(outline.statements) > 1)
    title = f"recompute `{code.excerpt(outline.statements[0])}`{more} in backward"
    return Edit(title, [writing.replacing(code, outline.statements, new), importing])


def _modules(code: Code, statement: ast.stmt, modules: str, _: int) -> Edit:
    changes = [
        writing.under(code, statement, f"gradhound.checkpointed({modules})"),
        writing.importing(code, "import gradhound"),
    ]
    return Edit(f"recompute each of `{modules}` in backward", changes)


def _segments(code: Code, call: ast.Call, size: int, _: int) -> Edit:
    statement, layers = code.statement_of(call), code.source(call.func)
    name = code.unused_name("segments", call)
    making = f"{name} = [{layers}[start : start + {size}] for start in range(0, len({layers}), {size})]"
    changes = [
        code.replace(call.func, f"torch.nn.Sequential(*{name})"),
        writing.under(code, statement, f"gradhound.checkpointed({name})", making),
    ]
    changes += [writing.importing(code, f"import {each}") for each in ("torch", "gradhound")]
    return Edit(f"recompute `{layers}` in backward, {size} layers at a time", changes)


def _on_host(code: Code, statement: ast.stmt, _: int) -> Edit:
    changes = [
        writing.under(code, statement, "torch.autograd.graph.save_on_cpu(pin_memory=True)"),
        writing.importing(code, "import torch"),
    ]
    return Edit("keep what this line saves for backward on the host", changes)


def _trainers_switch(settings: trainers.Settings, _: int) -> Edit:
    return settings.edit("set `gradient_checkpointing=True`", [settings.set("gradient_checkpointing", True)])


def _models_switch(code: Code, statement: ast.stmt, model: str, _: int) -> Edit:
    line, loops = f"{model}.gradient_checkpointing_enable()", code.loops_around(statement)
    if not loops:  # it may be in a function that runs at every step
        line = f"if not {model}.is_gradient_checkpointing:\n{writing.INDENT}{line}"
    return Edit(
        f"switch on the gradient checkpointing of `{model}`",
        [code.insert_before(loops[-1] if loops else statement, line)],
    )
