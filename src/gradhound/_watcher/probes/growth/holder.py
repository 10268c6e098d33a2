"""Follows one growing holder from census to census, and learns whether a backward ever needs what it holds."""

from __future__ import annotations

import os
import weakref
from collections import Counter, deque
from dataclasses import replace
from types import FunctionType
from typing import Any, Literal

from torch import nn, optim

from gradhound._capture.records import Holding, Library, Mark, Size, Sketch, Use
from gradhound._diagnose import thresholds
from gradhound._diagnose.growth.sizes import rough_bytes, runs_of_growth
from gradhound._source import entries, reading
from gradhound._source.statements import Statement, is_in_constructor, statement_at
from gradhound._source.syntax import is_in_place
from gradhound._watcher.graph import tagging
from gradhound._watcher.graph.backward_pass import BackwardPass
from gradhound._watcher.graph.sketch import sketch
from gradhound._watcher.graph.tagging import Backward, Tag, Tagged, Walk
from gradhound._watcher.heap.census import Census
from gradhound._watcher.heap.search import Entry, Route
from gradhound._watcher.program import libraries
from gradhound._watcher.program.loops import LoopState
from gradhound._watcher.program.stores import StoreWatch, last_name, sites_in_source, writes_to
from gradhound._watcher.runtime import passive, torch_api
from gradhound._watcher.runtime.sites import CodeMap, Site, Spot, line_of, stack_of

Shape = Literal["collection", "chain", "tensor"]

_OPTIMIZERS = os.path.dirname(optim.__file__) + os.sep
_MOST_SIZES = 32
_MOST_WITNESSES = 8
_INSPECTIONS = 4
_HEAVIEST_SITES = 6
_WATCHED_RISE_BYTES = thresholds.NOTABLE_BYTES // 4
_LEAST_GROWING_TENSOR_BYTES = 16 * 1024
_BRIEF_WATCH_STEPS = 4
_LINK_SHARE = 0.2  # the additions that join independent batches save next to nothing


class GrowingHolder:
    def __init__(
        self, loop: LoopState, entry: Entry, shape: Shape, first: Size, by_length: bool, user: CodeMap
    ) -> None:
        self.loop = loop
        self.key = entry.key
        self.route = entry.route()
        self.shape = shape
        self.sizes = [first]
        self.gains = 0
        self.watch = StoreWatch(self.route, by_length)
        self.watch_until = 0  # a step of its loop
        self.has_news = False  # its latest gain is a reason to look closer
        self.use: Use | None = None
        self.awaits_backward = False
        self.weights: set[int] = set()
        self.optimizer_steps: int | None = None  # of the optimizers of `weights`, when it was first seen
        self.tag_witnesses: list[tuple[int, weakref.ref[Tag]]] = []
        self.storage_witnesses: list[tuple[int, weakref.ref[Any]]] = []
        self._last_seen: list[weakref.ref[Any]] = []
        self._facts = Holding(f"{loop.key}:{entry.key}", loop.key, str(self.route), shape, ())
        owner = entry.parent if entry.parent and entry.via[0] == "attribute" else None
        self._owner_type = type(owner.value) if owner else None
        if owner and type(passive.class_attribute(type(owner.value), "reset")) is FunctionType:
            self._facts = replace(self._facts, owner=str(owner.route()))
        self._facts = replace(self._facts, is_optimizers=_belongs_to_optimizer(entry))
        self._decorator = _decorator_of(next(each for each in entry.lineage() if each.via[0] != "inside").value)
        self._user = user
        self._library_files = libraries.files_around(entry, user)
        self._example_name = ""
        self._models: list[str | None] = []  # for each model in it, the field of its entry that leads to it
        self._reached: set[int] = set()
        self._last_added: set[int] = set()
        self._last_weights: set[int] = set()
        self._inspections = self._largest_bytes = 0
        self._before_last_gain = 0  # the step of the census that came before it

    @property
    def is_pending(self) -> bool:
        """It holds graphs that a backward may yet want."""
        return self.use is None and self.sizes[-1].nodes > 0 and not self.sizes[-1].spent_nodes

    @property
    def saves_nothing(self) -> bool:
        """It collects graphs that backward has emptied. The newest may still be waiting for its own."""
        before, now = self.sizes[-2:]
        is_flat = sum(now.saved.values()) <= sum(before.saved.values())
        return self.shape == "collection" and now.spent_nodes > before.spent_nodes > 0 and is_flat

    @property
    def has_gone_quiet(self) -> bool:
        """It grew once, as warm-up does, and has had several censuses to do so again."""
        return self.gains < 2 and not any(size.gained for size in self.sizes[-3:])

    def older_storages(self) -> list[weakref.ref[Any]]:
        return [life for step, life in self.storage_witnesses[:2] if step < self.loop.steps and life() is not None]

    def use_by(self, call: Backward) -> Use:
        return Use(stack_of(call.site), self.loop.steps, call.retains, call.site == self.loop.site)

    def note_use(self, call: Backward, walk: BackwardPass) -> None:
        earlier = [tag for step, witness in self.tag_witnesses if step < self.loop.steps and (tag := witness())]
        serials = {tag.serial for _, tag in walk.runs} if earlier else set()
        needed = next((tag for tag in earlier if tag.serial in serials), None)
        if needed or (earlier and not walk.complete):
            splits = walk.is_linear_in(needed) if needed and walk.complete else None
            self.use = replace(self.use_by(call), splits=splits, saved=walk.saved())

    def add(self, size: Size, entry: Entry | None, members: list[Entry], census: Census) -> None:
        """`members` are the entries under the holder."""
        continues = (
            self._facts.mark == "hooks" or not self._last_seen or any(life() is not None for life in self._last_seen)
        )
        self.sizes.append(replace(size, continues=continues))
        self.gains += size.gained
        if len(self.sizes) > _MOST_SIZES:
            middle = slice(_MOST_SIZES // 2, _MOST_SIZES // 2 + 2)
            self.sizes[middle] = [_merged(*self.sizes[middle])]
        heads = [each for each in members if each in census.heads]
        heads.sort(key=lambda each: torch_api.node_number(census.heads[each]))
        self._choose_witnesses(size.step, heads, members, census)
        if size.gained and entry is not None:
            self._describe(entry, heads, members, census)
            if heads and self._inspections < _INSPECTIONS:
                self._inspect_graphs([census.heads[each] for each in heads])
        if size.gained:
            self._note_gain(size)

    def _note_gain(self, size: Size) -> None:
        """A variable that takes batches of many sizes gains at every other census, and seldom sets a record."""
        now, before = rough_bytes(size), self._largest_bytes
        self._largest_bytes = max(now, before)
        is_steady = self.sizes[-2].gained  # as a buffer is that was emptied, and fills again
        self.has_news = self.shape != "tensor" or (now > _LEAST_GROWING_TENSOR_BYTES and (now > before or is_steady))
        self.watch.is_long = _deserves_long_watch(self.sizes, has_mark=bool(self._facts.mark))
        # Two stores fell within this span, or one since the loop began. Two more should come in twice as long.
        span, self._before_last_gain = size.step - self._before_last_gain, self.sizes[-2].step
        self.watch_until = size.step + _BRIEF_WATCH_STEPS + 2 * span * self.watch.is_long
        self.watch.is_overdue = False

    def _choose_witnesses(self, step: int, heads: list[Entry], members: list[Entry], census: Census) -> None:
        tag = tagging.tag_of(census.heads[heads[-1]]) if heads else None
        storages = [storage for each in members for storage in census.storages.get(each, ())]
        # Both ends, since a queue loses its oldest and a stack its newest.
        tags = [each for head in heads[:1] + heads[-1:] if (each := tagging.tag_of(census.heads[head]))]
        lives = [storage.life for storage in storages[:1] + storages[-1:]] if self.shape == "collection" else []
        self._last_seen = [*map(weakref.ref, tags)] or lives
        saved = [census.saved_by[each] for each in heads if each in census.saved_by]
        if tag:
            _remember(self.tag_witnesses, step, weakref.ref(tag))
        if saved:
            _remember(self.storage_witnesses, step, saved[-1].life)

    def _describe(self, entry: Entry, heads: list[Entry], members: list[Entry], census: Census) -> None:
        sized = [each for each in members if each in census.storages]
        largest = max(sized, key=lambda each: sum(census.totals[each].own.values()), default=None)
        example = heads[-1] if heads else largest
        tag = tagging.tag_of(census.heads[heads[-1]]) if heads else None
        self._models = _model_fields(entry, members)
        self._example_name = last_name(example.route()) if example and example.via[0] == "attribute" else ""
        self._facts = replace(
            self._facts,
            example=str(example.route()) if example else "",
            links=(example or entry).links(),
            capacity=deque.maxlen.__get__(entry.value) if passive.is_a(entry.value, deque) else None,
            mark=_mark(self.route, members, is_function_cache=self._decorator is not None),
            made=stack_of(tag.site) if tag and tag.site else self._facts.made,
            keeps_scalars=bool(
                largest and torch_api.is_tensor(largest.value) and torch_api.is_first_scalar(largest.value)
            ),
            is_weight=self._facts.is_weight or (self.shape == "chain" and _is_weight(entry, tag)),
        )

    def _inspect_graphs(self, heads: list[Any]) -> None:
        """Compares the nodes that this step added with those that the step before added."""
        added = list(Walk()(heads, stop=lambda tag: tag.serial in self._reached))
        sizes = {tag.serial: sum(storage.size for storage in tagging.saved_storages(node)) for node, tag in added}
        leaves = [leaf for node, tag in added if tag.leaves for leaf in tagging.leaves_of(node)]
        weights = {torch_api.identity(leaf) for leaf in [*filter(torch_api.is_parameter, leaves)] or leaves}
        if self._inspections:
            last = self._last_weights
            built_on = tagging.dependents(added, self._takes_in_last_step)
            self._facts = replace(
                self._facts,
                independent=sum(sizes[serial] for serial in built_on) <= _LINK_SHARE * sum(sizes.values()),
                same_model=self._facts.same_model and not (weights and last and weights.isdisjoint(last)),
            )
            if not self._facts.sketch:
                self._facts = replace(self._facts, sketch=self._sketch(heads, added))
        is_unused = all(tag.site and tag.ran_in is None for _, tag in added)
        is_unused &= self._facts.never_differentiated or not self._inspections
        self._facts = replace(self._facts, never_differentiated=is_unused)
        copies = (tag.site for node, tag in added if tag.ran_in is None and tagging.operation(node) == "Clone")
        if cloned := next(filter(None, copies), None):
            self._facts = replace(self._facts, cloned=stack_of(cloned))
        self._note_lines(added, sizes)
        self.weights |= weights
        self._last_weights = weights
        self._inspections += 1
        self._last_added = set(sizes) if self._inspections < _INSPECTIONS else set()
        self._reached = self._reached | set(sizes) if self._inspections < _INSPECTIONS else set()

    def _sketch(self, heads: list[Any], added: list[Tagged]) -> Sketch:
        """This step's graph, and the nodes of the last step's that it takes in."""
        ties = {id(node): node for _, tag in added for node in tag.children}.values()
        earlier = [(node, tag) for node in ties if (tag := tagging.tag_of(node)) and tag.serial in self._last_added]
        held = [tag for tag in map(tagging.tag_of, heads[-1:]) if tag]
        return sketch([*earlier, *added], lambda tag: tag.serial in self._last_added, held)

    def _takes_in_last_step(self, tag: Tag) -> bool:
        return any(child.serial in self._last_added for child in tagging.child_tags(tag))

    def _note_lines(self, added: list[Tagged], sizes: dict[int, int]) -> None:
        by_site: Counter[Site] = Counter()
        for _, tag in added:
            if tag.site:
                by_site[tag.site] += sizes[tag.serial] + 1
        spots = dict.fromkeys(spot for site, _ in by_site.most_common(_HEAVIEST_SITES) for spot in site)
        if spots:
            self._facts = replace(self._facts, built_by=tuple(map(line_of, spots)))

    def record(self) -> Holding:
        sites, inferred, user_files = self.watch.sites(), False, tuple(self._user.files())
        if self.shape == "chain" and self._facts.made:  # `for state in steps():` only receives it
            sites = [site for site in sites if not ((each := statement_at(*site[-1][:2])) and each.is_loop)]
        if not sites or _only_calls_backward(sites[0]):  # a hook on a device thread stores unseen
            guesses = sites_in_source(last_name(self.route), user_files)
            if not guesses and self._example_name:  # as in `item.value = x`, for each item of a list
                guesses = sites_in_source(self._example_name, user_files, rebinding=True)
            guesses = [each for each in guesses if not is_in_constructor(*each[-1][:2])] or guesses
            if len(guesses) == 1:
                sites, inferred = guesses, True
        if self._decorator and self._decorator[0] in user_files and not self.sizes[-1].graph_tensors:
            sites, inferred = [(*(sites[0] if sites else ()), self._decorator)], False  # the line that sets no bound
        statement = statement_at(*sites[0][-1][:2]) if sites else None
        is_large = rough_bytes(self.sizes[-1]) >= thresholds.MARKED_BYTES  # and so worth reading all the source
        return replace(
            self._facts,
            sizes=tuple(self.sizes),
            stores=tuple(stack_of(site) for site in sites[:4]),
            store_inferred=inferred,
            feeds_itself=bool(statement and statement.feeds_itself),
            is_updated_in_place=bool(statement and not statement.assigns and any(map(is_in_place, statement.calls))),
            may_be_sampled=not is_large or reading.draws_entries(user_files, last_name(self.route)),
            may_be_read=not (is_large and self._facts.owner)
            or reading.calls_any(user_files, "compute", "reset", "log", "log_dict"),
            idle_models=self._idle_models() if is_large else 0,
            each=entries.loop_variable(sites[0], self.loop.site) if sites and self.shape == "collection" else "",
            use=self.use,
            library=self._library(statement),
            awaits_backward=self.awaits_backward and self.use is None,
        )

    def _idle_models(self) -> int:
        if len(self._models) < thresholds.PILED_MODELS:
            return 0
        files = (*self._user.files(), *self._library_files)
        return 0 if entries.may_use_every_entry(files, last_name(self.route), self._models[0]) else len(self._models)

    def _library(self, statement: Statement | None) -> Library | None:
        name = last_name(self.route)
        if writes_to(statement, name):
            return None
        return libraries.storing(
            name, self._library_files, rebinding=self.shape != "collection", owner=self._owner_type
        )


def _model_fields(holder: Entry, members: list[Entry]) -> list[str | None]:
    """One for each of the holder's entries that has a model. A model's own list of layers has none."""
    if any(passive.is_a(each.value, nn.Module) for each in holder.lineage()):
        return []
    fields: dict[Entry, str | None] = {}
    for member in members:
        if member is not holder and passive.is_a(member.value, nn.Module):  # nearest first, so no layer comes first
            item, *inner = [each for each in member.lineage() if each.depth > holder.depth][::-1]
            field = inner[0].via[1] if inner else None
            fields.setdefault(item, field if type(field) is str else None)
    return list(fields.values())


def _belongs_to_optimizer(entry: Entry) -> bool:
    """To one of torch's own, as L-BFGS's history does."""
    code = entry.route().root.code
    if code is not None and code.co_filename.startswith(_OPTIMIZERS):
        return True
    owners = (each.value for each in entry.lineage() if passive.is_a(each.value, optim.Optimizer))
    return any(type(each).__module__.startswith("torch.optim.") for each in owners)


def _merged(dropped: Size, kept: Size) -> Size:
    return replace(
        kept,
        gained=dropped.gained or kept.gained,
        continues=dropped.continues and kept.continues,
        steps_unseen=dropped.steps_unseen or kept.steps_unseen,
    )


def _remember(witnesses: list[tuple[int, weakref.ref[Any]]], step: int, witness: weakref.ref[Any]) -> None:
    witnesses[:] = [each for each in witnesses if each[1]() is not None][: _MOST_WITNESSES - 1]
    witnesses.append((step, witness))


def _only_calls_backward(site: Site) -> bool:
    statement = statement_at(*site[-1][:2])
    return bool(statement and "backward" in statement.calls and not statement.fills)


def _decorator_of(cache: object) -> Spot | None:
    function = passive.instance_dict(cache).get("__wrapped__")
    if type(function) is not FunctionType:
        return None
    return function.__code__.co_filename, function.__code__.co_firstlineno, function.__code__.co_qualname


def _is_weight(entry: Entry, tag: Tag | None) -> bool:
    """A parameter, or what a module has in place of one: gradients are taken against it."""
    owner: Any = entry.parent.value if entry.parent else None
    if not torch_api.is_tensor(entry.value):  # the variable has since been given something else
        return False
    if torch_api.is_parameter(entry.value) or not passive.is_a(owner, nn.Module):
        return torch_api.is_parameter(entry.value)
    is_input = tag is not None and any(each.was_input for each in (tag, *tagging.child_tags(tag)))
    return is_input or torch_api.retains_grad(entry.value) or entry.via[1] in torch_api.own_parameters(owner)


def _deserves_long_watch(sizes: list[Size], has_mark: bool) -> bool:
    """Since it was last emptied, a holder has grown in a way that may become a finding."""
    run = runs_of_growth(sizes)[0]
    is_repeated = sum(size.gained for size in run[1:]) >= thresholds.GAINS
    rise = rough_bytes(run[-1]) - rough_bytes(run[0])
    return rise >= _WATCHED_RISE_BYTES or (is_repeated and (has_mark or run[-1].nodes > 0))


def _mark(route: Route, members: list[Entry], *, is_function_cache: bool) -> Mark:
    if route.hops and route.hops[-1].key in torch_api.HOOK_TABLES:
        return "hooks"
    if any(passive.is_a(each.value, BaseException) or type(each.value).__name__ == "traceback" for each in members):
        return "exceptions"
    for each in members:
        is_key = any(outer.via[0] == "key" for outer in (each, each.parent) if outer)
        if is_key and torch_api.is_tensor(each.value) and not torch_api.is_parameter(each.value):
            return "tensor-keys"
        if is_key and is_function_cache and passive.is_a(each.value, nn.Module):
            return "model-keys"
    return ""
