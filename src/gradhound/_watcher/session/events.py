"""Keeps the run's counts up to date at each thing that the program does, and passes that on to the probes."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradhound._capture.records import Blind
from gradhound._watcher.graph import tagging
from gradhound._watcher.graph.backward_pass import BackwardPass
from gradhound._watcher.probe import BackwardCall, Probe, Run
from gradhound._watcher.probes.cycles import Cycles
from gradhound._watcher.probes.errors import Errors
from gradhound._watcher.probes.eval_mode import EvalMode
from gradhound._watcher.probes.growth import Growth
from gradhound._watcher.probes.loader_workers import LoaderWorkers
from gradhound._watcher.probes.loss_samples import LossSamples
from gradhound._watcher.probes.missing_gradients import MissingGradients
from gradhound._watcher.probes.notebook_history import NotebookHistory
from gradhound._watcher.probes.peak import Peaks
from gradhound._watcher.probes.stale_gradients import Stale
from gradhound._watcher.probes.unread_gradients import UnreadGradients
from gradhound._watcher.probes.untrained_weights import Untrained
from gradhound._watcher.probes.unused_graphs import UnusedGraphs
from gradhound._watcher.program.censuses import Censuses, LoopCensus
from gradhound._watcher.program.loops import Loops, LoopState
from gradhound._watcher.program.optimizers import Optimizers
from gradhound._watcher.runtime import bounded_calls, torch_api
from gradhound._watcher.runtime.allocators import Ledger
from gradhound._watcher.runtime.sites import CodeMap, frames_from
from gradhound._watcher.session.fast_path import FastPath
from gradhound._watcher.session.output import Output
from gradhound._watcher.session.step_limit import StepLimit
from gradhound._watcher.session.when_to_trace import WhenToTrace, is_no_place_to_work
from gradhound._watcher.tracing.trace import Trace
from gradhound._watcher.tracing.turns import Turn

ProbeTypes = tuple[Callable[[Run], Probe], ...]
PROBES: ProbeTypes = (
    Errors,
    Peaks,
    Growth,
    Cycles,  # after Growth, which says when graphs are too deep to be searched
    MissingGradients,
    UnreadGradients,
    Untrained,
    Stale,
    EvalMode,
    LossSamples,
    UnusedGraphs,
    LoaderWorkers,
    NotebookHistory,
)

_WALKED_FIRST_STEPS = 2
_WRITTEN_FIRST_STEPS = 8
_WRITE_SECONDS = (0.5, 10.0)
_WRITE_SHARE = 0.1  # of the run, which is how stale the step count may be after a kill


class Owner(Protocol):
    output: Output
    guard: Callable[..., Any]
    caught: Callable[[BaseException], None]

    def attempt(self, work: Callable[..., Any], *arguments: Any) -> Any: ...
    def detach(self, *, from_callback: bool = False) -> None: ...
    def stop_at_limit(self, frame: FrameType) -> None: ...
    @property
    def stopped(self) -> bool: ...


class Events:
    def __init__(
        self, owner: Owner, user: CodeMap, limit: StepLimit | None, probes: ProbeTypes, ledger: Ledger | None
    ) -> None:
        self.guard, self.attempt, self.caught = owner.guard, owner.attempt, owner.caught
        self.next_write = 0.0
        self._owner, self._limit = owner, limit
        graph, loops, optimizers, emit = tagging.GraphReader(), Loops(), Optimizers(), owner.output.emit
        loops.allocators.ledger = ledger
        censuses = Censuses(user, graph, loops, emit)
        self.run = Run(user, graph, loops, optimizers, censuses, Trace(self, user, graph, optimizers), emit)
        self.probes: list[Probe] = [probe(self.run) for probe in probes]
        self.when_to_trace = WhenToTrace(self.run)
        self.fast_path = FastPath(self.run, self.when_to_trace.accepts_size)
        self._written: dict[LoopState, tuple[int, bool]] = {}
        self._started = time.monotonic()

    def write_records(self, frame: FrameType) -> None:
        now, (shortest, longest) = time.monotonic(), _WRITE_SECONDS
        self.next_write = now + min(longest, max(shortest, _WRITE_SHARE * (now - self._started)))
        for loop in self.run.loops:
            if self._written.get(loop) != (loop.steps, loop.counted) and (loop.kind != "plain" or loop.memory.readings):
                self._written[loop] = loop.steps, loop.counted
                self.run.emit(loop.record(self.run.loops.allocators.capacity()))
        for probe in self.probes:
            for record in probe.records(frame):
                self.run.emit(record)

    def _turn(self, loop: LoopState, frame: FrameType, steps: int = 1) -> None:
        if loop.steps == 0 and loop.kind != "plain":
            if torch.utils.data.get_worker_info() is not None:  # a DataLoader's worker neither writes nor prints
                self._owner.detach(from_callback=True)
                return
            self._owner.output.open(is_training=True)
        self.run.loops.turn(loop, steps)
        for probe in self.probes:
            probe.loop_turned(loop)
        has_news = self.run.censuses.take_if_due(loop, frame, self._census_taken)
        is_early = loop.steps <= _WRITTEN_FIRST_STEPS and loop.calls_backward
        if has_news or is_early or time.monotonic() >= self.next_write:
            self.write_records(frame)

    def _census_taken(self, taken: LoopCensus) -> bool:
        return sum(probe.census_taken(taken) for probe in self.probes) > 0

    def loop_turned(self, turn: Turn, frame: FrameType) -> None:
        """A loop with no backward, which only a trace can see."""
        loop = self.run.loops.loop_at(turn.site, turn.kind)
        if loop is None or (turn.kind == "plain" and loop.kind != "plain"):
            return
        loop.count_run(turn.steps, turn.is_first)
        self.run.trace.loop_turned(loop, turn)
        self._turn(loop, frame, turn.steps)
        if self._limit and self._limit.stops_turn(self.run, loop, turn):
            self._owner.stop_at_limit(frame)

    def look(self, frame: FrameType) -> None:
        for probe in self.probes:
            probe.look(frame)

    def sample(self) -> tuple[float, bool]:
        """The seconds until the next, and whether the main thread should look now."""
        return min(probe.sample() for probe in self.probes), self.wants_look()

    def wants_look(self) -> bool:
        return any(probe.wants_look() for probe in self.probes)

    def tick(self, frame: FrameType) -> None:
        if not any(map(is_no_place_to_work, frames_from(frame))):
            self.look(frame)
        self.when_to_trace.tick(frame)

    def mode_changed(self, frame: FrameType, module: nn.Module) -> None:
        for probe in self.probes:
            probe.mode_changed(module, frame)
        self.when_to_trace.mode_changed(frame, module)

    def loader_made(self, frame: FrameType, loader: object) -> None:
        self.run.loaders.made(loader, self.run.user.site_of(frame))

    def loader_started(self, loader: object) -> None:
        self.run.loaders.started(loader, self.run.loops.backwards)

    def cannot_see(self, what: str) -> None:
        self.run.emit(Blind(what, what))

    def trace_ended(self, cut_short: bool) -> None:
        for probe in self.probes:
            probe.trace_ended()
        if cut_short:
            self.run.loops.lose_count()

    def backward_begins(self, frame: FrameType, outputs: Any, options: Any, fills: bool) -> BackwardCall | None:
        is_nested = torch_api.in_backward() or bounded_calls.is_inside()  # as reentrant checkpointing's calls are
        if is_nested or torch_api.in_compiler():
            return None
        run, trace = self.run, self.run.trace
        if trace.lines.running_here:
            trace.lines.note_nodes()
        if not (site := run.user.site_of(frame)) and not run.loops.backwards:
            run.user.adopt_program(frame)
            site = run.user.site_of(frame)
            trace.close()
        if loop := run.loops.loop_at(site, "backward" if fills else "grad"):
            if self._limit and self._limit.stops_backward(loop):
                self._owner.stop_at_limit(frame)
            self._turn(loop, frame)
        if self._owner.stopped:
            return None
        previous, is_traced = next(iter(run.loops.recent_backwards(1)), None), trace.is_detailed
        facts = run.loops.note_backward(site, loop.steps if loop else 0, options, fills)
        trace.lines.backwards = facts.number
        if loop is not None:
            due = self.when_to_trace.at_backward(loop, frame, facts.clock)
            loop.is_fast_until = min(due, loop.memory.next_sample, loop.census.plan.due)
            self.fast_path.learn(loop, frame, site)
        call = BackwardCall(facts, loop, outputs, options[3] or (), previous, is_traced)
        if trace.is_detailed or 0 < facts.step <= _WALKED_FIRST_STEPS or any(p.wants_walk() for p in self.probes):
            for output in filter(torch_api.is_tensor, outputs):
                run.loops.allocators.notice(str(torch_api.device_of(output)))
            call.walk = BackwardPass(run.graph, outputs, call.inputs)
            call.feeding = trace.statements.cuts.feeding(site, outputs) if trace.is_detailed else ()
            call.saved_bytes = trace.nodes.mark_used(call.walk)
        else:
            trace.walked_since = facts.clock
        for probe in self.probes:
            probe.before_backward(call, frame)
        return call

    def backward_ended(self, frame: FrameType, call: BackwardCall, result: Any) -> None:
        facts, loop = call.facts, call.loop
        if call.walk is not None:
            call.walk.mark_as_run(facts)
            leaves = call.walk.leaves()
            call.filled = leaves if facts.fills_gradients and loop else None
            self.run.trace.backward_ran(facts, call.outputs, has_filled=call.filled is not None)
            if facts.creates_graph:
                gradients = map(torch_api.read_gradient, leaves) if facts.fills_gradients else result
                self.run.graph.tag(tagging.nodes_of(each for each in gradients if each is not None), facts.site)
                if loop is not None and not facts.fills_gradients:
                    loop.adapts_weights = any(map(_is_weight, call.inputs))
        for probe in self.probes:
            probe.after_backward(call, frame)
        if loop is not None:
            self.run.trace.step_ended(loop)

    def backward_failed(
        self, frame: FrameType, call: BackwardCall | None, outputs: Any, options: Any, error: Exception
    ) -> None:
        """With no `call`, the step had taken the fast path."""
        call = call or BackwardCall(self.run.loops.recent_backwards(1)[0], None, outputs, options[3] or ())
        for probe in self.probes:
            probe.backward_failed(call, frame, error)

    def optimizer_built(self, frame: FrameType, optimizer: Optimizer) -> None:
        self.fast_path.inherit(self.run.optimizers.state_of(optimizer, self.run.user.site_of(frame)))
        self.when_to_trace.expect_forward(frame)

    def optimizer_steps(self, frame: FrameType, optimizer: Optimizer, done: bool) -> None:
        if torch_api.in_compiler() or bounded_calls.is_inside():
            return
        state = self.run.optimizers.state_of(optimizer)
        if done:
            state.is_fast_until = sys.maxsize
        for probe in self.probes:
            probe.optimizer_step(state, frame, done)
        if done:
            site = self.run.user.site_of(frame)
            state.steps += 1
            self.run.optimizers.steps += 1
            state.log_step(site, self.run.loops.backwards)
            self.fast_path.learn(state, frame, site)

    def module_gets(self, frame: FrameType, module: nn.Module, name: str, value: object) -> None:
        site = self.run.user.site_of(frame)
        if torch_api.is_tensor(value):
            self.run.optimizers.module_born(module, site, is_copy=False)
            self.run.trace.lines.weights_made += 1
        for probe in self.probes:
            probe.module_gets(module, name, value, site)
        self.when_to_trace.expect_forward(frame)

    def module_copied(self, frame: FrameType, module: nn.Module) -> None:
        self.run.optimizers.module_born(module, self.run.user.site_of(frame), is_copy=True)

    def workers_started(self, frame: FrameType, pids: tuple[int, ...]) -> None:
        for probe in self.probes:
            probe.workers_started(pids, frame)


def _is_weight(value: Tensor) -> bool:
    return torch_api.is_tensor(value) and (torch_api.is_parameter(value) or torch_api.node_of(value) is not None)
