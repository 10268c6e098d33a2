"""The whole cost of a step at which nothing is due: recognise the call, and count it.

Between two steps the processor's caches lose all of our code, so each call or lookup here costs ten times its usual.
"""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import Any

from gradhound._diagnose import plan
from gradhound._watcher import torch_api
from gradhound._watcher.clock import Clock, LoopState
from gradhound._watcher.optimizers import Optimizers, OptimizerState
from gradhound._watcher.sites import Site, UserCode, frames_from

_MOST_RUTS = 8
_CALLER = 2  # frames between a method here and the caller of the hook

_frame_at = sys._getframe
_sequence_number = torch_api.sequence_number


Calls = tuple[tuple[int, int, CodeType], ...]
"""The depth, instruction and function of each of the user's frames."""
Rut = tuple[Any, Calls, Site]
"""A loop's or an optimizer's state, and the calls that keep leading to its step. A named tuple is slower to unpack."""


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
        frames = enumerate(frames_from(frame), _CALLER)
        calls = tuple(
            (depth, each.f_lasti, each.f_code) for depth, each in frames if self._user[each.f_code.co_filename]
        )
        ruts = self._backwards if isinstance(owner, LoopState) else self._steps
        if calls:
            others = [rut for rut in ruts if rut[0] is not owner or rut[2] != site]
            ruts[:] = [*others[1 - _MOST_RUTS :], (owner, calls, site)]

    def backward(self, options: tuple[Any, ...], fills: bool) -> bool:
        number = _sequence_number()
        for loop, calls, site in self._backwards:
            if (step := loop.steps + 1) < loop.coasts_until:
                for depth, instruction, code in calls:
                    try:
                        frame = _frame_at(depth)
                    except ValueError:
                        break
                    if frame.f_lasti != instruction or frame.f_code is not code:
                        break
                else:
                    if (nodes := number - loop.clock) != loop.usual_nodes:
                        is_unusual = self.minds_unusual_steps and plan.is_unusual_step(nodes, loop.usual_nodes)
                        if is_unusual and nodes not in loop.audited_sizes:
                            return False
                        loop.usual_nodes = nodes
                    loop.steps, loop.clock = step, number
                    clock = self._clock
                    clock.backwards += 1
                    clock.backward_log.append((clock.backwards, site, step, options[1], options[2], fills, number))
                    return True
        return False

    def optimizer_step(self, optimizer: object, done: bool) -> bool:
        for state, calls, site in self._steps:
            if state.steps < state.next_look and state.life() is optimizer:
                if not done:
                    return True
                for depth, instruction, code in calls:  # as above: a shared function would cost a call
                    try:
                        frame = _frame_at(depth)
                    except ValueError:
                        break
                    if frame.f_lasti != instruction or frame.f_code is not code:
                        break
                else:
                    state.steps += 1
                    self._optimizers.steps += 1
                    state.step_log.append((site, _sequence_number(), self._clock.backwards))
                    return True
        return False


for _callback in (Coasting.backward, Coasting.optimizer_step):
    torch_api.never_compile(_callback)
