"""The three hooks that run at every step. Where nothing is due, they only recognise the call and count it.

Between two steps the processor's caches lose all of our code, so each call or lookup here costs ten times its usual.
Hence the hooks share no helper.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol

from torch.compiler import is_compiling, is_dynamo_compiling

from gradhound._diagnose import plan
from gradhound._watcher import torch_api
from gradhound._watcher.clock import Clock, LoopState
from gradhound._watcher.guard import hide_own_frame
from gradhound._watcher.optimizers import Optimizers, OptimizerState
from gradhound._watcher.sites import Site, UserCode, frames_from

_MOST_RUTS = 8

_frame_at = sys._getframe
_sequence_number = torch_api.sequence_number


Calls = tuple[tuple[int, int, CodeType], ...]
"""The depth, instruction and function of each of the user's frames."""
Rut = tuple[Any, Calls, Site]
"""A loop's or an optimizer's state, and the calls that keep leading to its step. A named tuple is slower to unpack."""
Function = Callable[..., Any]


class StepEvents(Protocol):
    caught: Callable[[BaseException], None]

    def attempt(self, work: Function, *arguments: Any) -> Any: ...
    def backward_begins(self, frame: FrameType, outputs: Any, options: tuple[Any, ...], fills: bool) -> Any: ...
    def backward_ended(self, frame: FrameType, call: Any, result: Any) -> None: ...
    def backward_failed(self, frame: FrameType, call: Any, outputs: Any, options: Any, error: Exception) -> None: ...


class Coasting:
    def __init__(self, user: UserCode, clock: Clock, optimizers: Optimizers) -> None:
        self.is_allowed = False
        self.minds_unusual_steps = True  # while one may still lead to an audit
        self._user = user
        self._clock = clock
        self._optimizers = optimizers
        self._backwards: list[Rut] = []
        self._steps: list[Rut] = []

    def learn(self, owner: LoopState | OptimizerState, frame: FrameType, site: Site) -> None:
        frames = enumerate(frames_from(frame), 1)
        calls = tuple(
            (depth, each.f_lasti, each.f_code) for depth, each in frames if self._user[each.f_code.co_filename]
        )
        ruts = self._backwards if isinstance(owner, LoopState) else self._steps
        if calls:
            others = [rut for rut in ruts if rut[0] is not owner or rut[2] != site]
            ruts[:] = [*others[1 - _MOST_RUTS :], (owner, calls, site)]

    def around_backward(self, original: Function, events: StepEvents) -> Function:
        def run_backward(outputs: Any, *options: Any, **keywords: Any) -> Any:
            fills, coasts = keywords.get("accumulate_grad", True), False
            try:
                for loop, calls, site in self._backwards if self.is_allowed else ():
                    for depth, instruction, code in calls:
                        try:
                            if (frame := _frame_at(depth)).f_lasti != instruction or frame.f_code is not code:
                                break
                        except ValueError:  # the stack is not so deep
                            break
                    else:
                        step, number = loop.steps + 1, _sequence_number()
                        nodes = number - loop.clock
                        is_usual = nodes == loop.usual_nodes
                        coasts = step < loop.coasts_until and (is_usual or self._accepts(loop, nodes))
                        if coasts:
                            loop.steps, loop.clock, clock = step, number, self._clock
                            clock.backwards = count = clock.backwards + 1
                            is_plain = fills and options[1] is options[2] is False
                            if not (is_plain and is_usual and clock.repeating is loop):
                                clock.repeating = loop if is_plain else None
                                entry = (count, site, step, options[1], options[2], fills, number, nodes)
                                clock.backward_log.append(entry)
                            break
            except Exception as error:
                events.caught(error)
            call = None if coasts else events.attempt(events.backward_begins, _frame_at(1), outputs, options, fills)
            try:
                result = original(outputs, *options, **keywords)
            except BaseException as error:
                hide_own_frame(error)
                if (call or coasts) and isinstance(error, Exception):
                    events.attempt(events.backward_failed, _frame_at(1), call, outputs, options, error)
                del call
                raise
            if call is not None:
                events.attempt(events.backward_ended, _frame_at(1), call, result)
            return result

        return run_backward

    def _accepts(self, loop: LoopState, nodes: int) -> bool:
        """Takes a step's new size as the usual one, unless it calls for an audit."""
        is_unusual = self.minds_unusual_steps and plan.is_unusual_step(nodes, loop.usual_nodes)
        if is_unusual and nodes not in loop.audited_sizes:
            return False
        loop.usual_nodes = nodes
        return True

    def around_optimizer_step(self, look: Function, events: StepEvents) -> tuple[Function, Function]:
        """`look` is given the steps that cannot coast."""

        def before_step(optimizer: object, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling():  # cheaper than `is_compiling`, which can wait
                return
            try:
                for state, _, _ in self._steps if self.is_allowed else ():
                    if state.steps < state.next_look and state.address == id(optimizer):
                        return
            except Exception as error:
                events.caught(error)
            if not is_compiling():
                events.attempt(look, _frame_at(1), optimizer, False)

        def after_step(optimizer: object, args: Any, kwargs: Any) -> None:
            if is_dynamo_compiling():
                return
            try:
                for state, calls, site in self._steps if self.is_allowed else ():
                    if state.steps < state.next_look and state.address == id(optimizer):
                        for depth, instruction, code in calls:
                            try:
                                if (frame := _frame_at(depth)).f_lasti != instruction or frame.f_code is not code:
                                    break
                            except ValueError:
                                break
                        else:
                            state.steps += 1
                            self._optimizers.steps += 1
                            if (step := state.last_step).site is site:
                                step.clock, step.backwards = _sequence_number(), self._clock.backwards
                            else:
                                state.log_step(site, self._clock.backwards)
                            return
            except Exception as error:
                events.caught(error)
            if not is_compiling():
                events.attempt(look, _frame_at(1), optimizer, True)

        for hook in (before_step, after_step):
            torch_api.never_compile(hook)
        return before_step, after_step


torch_api.never_compile(Coasting._accepts)
