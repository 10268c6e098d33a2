"""Records the holders that grow from census to census, their storing lines, and whether a backward needs them."""

from __future__ import annotations

from types import FrameType

from gradhound._watcher.probe import BackwardCall, Ending, Probe, Run
from gradhound._watcher.probes.growth.compare import Holders
from gradhound._watcher.probes.growth.holder import GrowingHolder
from gradhound._watcher.program.censuses import LoopCensus
from gradhound._watcher.program.loops import LoopState
from gradhound._watcher.runtime.passive import collector_paused


class Growth(Probe):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        run.growing = self._holders = Holders(run.optimizers, run.user, run.censuses.too_deep)
        self._pending: list[GrowingHolder] = []  # they hold graphs that a backward may yet want

    def is_busy(self) -> bool:
        return bool(self._pending)

    def census_taken(self, taken: LoopCensus) -> bool:
        loop, trace = taken.loop, self.run.trace
        gained = [each for each in self._holders.compare(loop, taken.census) if each.has_news]
        for holder in gained:
            if loop.comprehension and loop.comprehension.is_at(holder.route):
                holder.watch.note(loop.site)
            elif loop.kind != "layers" or holder.is_pending:
                trace.watch_stores(holder.watch, taken.frame)
        trace.keep_watches({each.watch for each in self._holders if not each.has_gone_quiet})
        self.run.censuses.saving_nothing = {each.key for each in self._holders if each.saves_nothing}
        self._publish(loop)
        return bool(gained)

    def loop_turned(self, loop: LoopState) -> None:
        for holder in self._holders if self.run.trace.watches else ():
            holder.watch.is_overdue = holder.loop.steps > holder.watch_until

    def before_backward(self, call: BackwardCall, frame: FrameType) -> None:
        if call.walk is not None and not call.facts.creates_graph:
            for holder in self._pending:
                holder.note_use(call.facts, call.walk)
        if self._pending and not call.facts.retains:
            call.notes[self] = [(holder, life) for holder in self._pending for life in holder.older_storages()]

    def after_backward(self, call: BackwardCall, frame: FrameType) -> None:
        """A storage that only a holder's older graphs kept, and that died during a backward, was needed by it."""
        needed = [holder for holder, life in call.notes.get(self, ()) if holder.use is None and life() is None]
        for holder in needed:
            holder.use = holder.use_by(call.facts)
        if needed or (call.walk is not None and any(holder.use for holder in self._pending)):
            self._publish()

    def trace_ended(self) -> None:
        self._publish()

    def conclude(self, ending: Ending | None) -> None:
        """Measures the known holders once more, wherever in its step the program has stopped."""
        if ending is not None:
            loops = {each.loop for each in self._holders if each.gains and each.loop.census.plan.growing}
            for loop in sorted(loops, key=lambda loop: loop.ticks[-1])[-2:]:
                with collector_paused():
                    self._holders.measure_again(loop, self.run.censuses.take(ending.frames, loop))
        self._publish()

    def _publish(self, loop: LoopState | None = None) -> None:
        self._pending = [holder for holder in self._holders if holder.is_pending]
        for holder in self._holders:
            if holder.gains and loop in (None, holder.loop):
                steps = self.run.optimizers.steps_taken(holder.weights) if holder.is_pending else None
                holder.optimizer_steps = steps if holder.optimizer_steps is None else holder.optimizer_steps
                unchanged = steps is not None and steps == holder.optimizer_steps
                holder.awaits_backward = unchanged and not holder.loop.in_eval_mode
                if holder.gains > 1 or loop is None:
                    self.run.emit(holder.record())
