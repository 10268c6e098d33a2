"""The adapter for every private torch API that the watcher uses. `missing()` probes them."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from gradhound._watcher.runtime import passive, saved_slots

Node = Any
"""An autograd node. Its classes are generated in C++ and share no Python base."""

_C: Any = torch._C
_MOST_INNER_TENSORS = 8
_CUDA_GRAIN = 512  # its allocator hands out multiples of this, so a kept loss costs 512 bytes and not 4
_PLAIN_DISPATCH = passive.class_attribute(Tensor, "__torch_dispatch__")
_LEAF_NODE: Any = _C._functions.AccumulateGrad
_SLOTS_SHOW_DATA = hasattr(getattr(_C._autograd, "SavedTensor", None), "data")
_FAKE_MODE, _PROXY_MODE = _C._TorchDispatchModeKey.FAKE, _C._TorchDispatchModeKey.PROXY

MODULE_CALL: CodeType = getattr(nn.Module, "_wrapped_call_impl", nn.Module.__call__).__code__
BACKWARD_OWNER, BACKWARD_NAME = torch.autograd, "_engine_run_backward"
MODULE_TRAIN: CodeType = nn.Module.train.__code__
WORKERS_OWNER, WORKERS_NAME = sys.modules.get("torch.utils.data._utils.signal_handling"), "_set_worker_pids"
LOADER_ITERATOR = torch.utils.data.dataloader._BaseDataLoaderIter
HOOK_TABLES = frozenset(
    {"_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks"}
)
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
sequence_number: Callable[[], int] = getattr(torch.autograd, "_get_sequence_nr", lambda: 0)


def missing() -> list[str]:
    """The private APIs that this torch lacks. With any of them gone, nothing can be watched."""
    probes = {
        "autograd._engine_run_backward": hasattr(BACKWARD_OWNER, BACKWARD_NAME),
        "autograd._get_sequence_nr": hasattr(torch.autograd, "_get_sequence_nr"),
        "_C._current_graph_task_id": hasattr(_C, "_current_graph_task_id"),
        "_C.DisableTorchFunction": hasattr(_C, "DisableTorchFunction"),
        "_C._DisableTorchDispatch": hasattr(_C, "_DisableTorchDispatch"),
        "Node._sequence_nr": hasattr(_LEAF_NODE, "_sequence_nr"),
        "SavedTensor.data": _SLOTS_SHOW_DATA or saved_slots.are_readable(),
    }
    return [name for name, present in probes.items() if not present]


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


without_overrides: Callable[[], AbstractContextManager[None]] = getattr(_C, "DisableTorchFunction", nullcontext)
"""Keeps our reads away from `__torch_function__`, which is the user's code."""
without_dispatch: Callable[[], AbstractContextManager[None]] = getattr(_C, "_DisableTorchDispatch", nullcontext)


is_profiling: Callable[[], bool] = getattr(_C._autograd, "_profiler_enabled", bool)
record_operators: Callable[[bool], object] = getattr(_C._autograd, "_enable_record_function", bool)
"""Whether the profiler is told of this thread's operators."""


def never_compile(function: Callable[..., Any], *, nor_callees: bool = True) -> None:
    """Keeps torch.compile out of a callback without adding a wrapper's frame."""
    frames = getattr(getattr(_C, "_dynamo", None), "eval_frame", None)
    if frames is not None and hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if nor_callees else action.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    elif frames is not None:
        frames.skip_code(function.__code__)


def _compiler_switch() -> Callable[[object], object] | None:
    """torch 2.6 cannot be told to skip a function's callees, so there the compiler is switched off around them."""
    frames = getattr(getattr(_C, "_dynamo", None), "eval_frame", None)
    return None if frames is None or hasattr(frames, "set_code_exec_strategy") else frames.set_eval_frame


switch_compiler = _compiler_switch()


def is_tensor(value: object) -> TypeGuard[Tensor]:
    # Not isinstance: that consults `__class__`, which a proxy may compute.
    return issubclass(type(value), Tensor)


def is_parameter(tensor: Tensor) -> bool:
    base = _read_base(tensor)
    return issubclass(type(tensor if base is None else base), nn.Parameter)


def base_of(tensor: Tensor) -> Tensor:
    base = _read_base(tensor)
    return tensor if base is None else base


# Through torch's own descriptors, since a subclass may override any attribute.
identity: Callable[[Tensor], int] = _C.TensorBase._cdata.__get__
requires_grad: Callable[[Tensor], bool] = _C.TensorBase.requires_grad.__get__
retains_grad: Callable[[Tensor], bool] = _C.TensorBase.retains_grad.__get__
device_of: Callable[[Tensor], torch.device] = _C.TensorBase.device.__get__
_is_on_cpu: Callable[[Tensor], bool] = _C.TensorBase.is_cpu.__get__
_read_layout: Callable[[Tensor], torch.layout] = _C.TensorBase.layout.__get__
_read_base: Callable[[Tensor], Tensor | None] = _C.TensorBase._base.__get__
_read_node: Callable[[Tensor], Node | None] = _C.TensorBase.grad_fn.__get__
dtype_of: Callable[[Tensor], torch.dtype] = _C.TensorBase.dtype.__get__
is_nested: Callable[[Tensor], bool] = _C.TensorBase.is_nested.__get__
shape_of: Callable[[Tensor], tuple[int, ...]] = _C.TensorBase.size
read_version: Callable[[Tensor], int] = _C.TensorBase._version.__get__


def version(tensor: Tensor) -> int:
    try:
        return read_version(tensor)
    except RuntimeError:  # inference tensors have none
        return 0


def version_probe(tensor: Tensor) -> Tensor | None:
    """An empty tensor that shares `tensor`'s version counter, and so shows its writes without holding its memory."""
    if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
        return None
    try:
        with _C._DisableTorchDispatch():
            probe = tensor.detach()
            probe.data = torch.empty(0, dtype=tensor.dtype, device="cpu")
        read_version(probe)
    except RuntimeError:
        return None
    return probe


def node_of(tensor: Tensor) -> Node | None:
    """`grad_fn`, read passively. On a view of a base that was written to, the plain read would create a node."""
    base = base_of(tensor)
    if base is not tensor and version(base):
        if not requires_grad(tensor):
            return None
        tensor = base
    try:
        return _read_node(tensor)
    except RuntimeError:
        return None


def gradient_of(tensor: Tensor) -> Tensor | None:
    """`.grad`, without the warning that non-leaves give."""
    if not requires_grad(tensor):
        return None
    is_plain_leaf = node_of(tensor) is None and (base_of(tensor) is tensor or not version(tensor))
    return read_gradient(tensor) if is_plain_leaf or retains_grad(tensor) else None


read_gradient: Callable[[Tensor], Tensor | None] = _C.TensorBase.grad.__get__


def hook_tables(tensor: Tensor) -> Iterator[tuple[str, object]]:
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if table := getattr(_C.TensorBase, name).__get__(tensor):
            yield name, table


def current_node() -> Node | None:
    return _C._current_autograd_node()


def output_size(node: Node) -> int:
    """The number of values in its first result."""
    try:
        return int(math.prod(node._input_metadata[0].shape))
    except (RuntimeError, IndexError):
        return 0


def own_values(tensor: object) -> Tensor | None:
    """A plain view of a tensor's real numbers, or of this rank's share of them, if they can be read."""
    if not is_tensor(tensor):
        return None
    if is_wrapper(tensor):
        return own_values(getattr(tensor, "_local_tensor", None))
    if _read_layout(tensor) is torch.sparse_coo:
        return own_values(_C.TensorBase.detach(tensor)._values())
    if dtype_of(tensor).is_complex and not is_nested(tensor):
        return own_values(torch.view_as_real(_C.TensorBase.detach(tensor).resolve_conj()))
    if not dtype_of(tensor).is_floating_point or dtype_of(tensor).itemsize < 2 or is_nested(tensor):
        return None
    has_memory = any(each.size for each in storages_of(tensor))  # FSDP frees weights that are still saved
    return _C.TensorBase.detach(tensor) if has_memory else None


def leaf_of(node: Node) -> Tensor | None:
    return node.variable if type(node) is _LEAF_NODE else None


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def gives_one_number(node: Node) -> bool:
    try:
        return [math.prod(each.shape) for each in node._input_metadata] == [1]
    except RuntimeError:  # a nested tensor has no shape
        return False


def is_custom(node: object) -> bool:
    """The node of a custom Function, which is also its `ctx`."""
    return issubclass(type(node), _C._FunctionBase)


class Storage(NamedTuple):
    """One storage. `key` tells storages apart for as long as `life` is alive."""

    key: int
    device: str
    size: int
    shown: int
    life: weakref.ref[Any]


placement: Callable[[torch.UntypedStorage], tuple[str, int]] | None = None
"""The device and size that a storage stands for, in a run whose tensors have no memory behind them."""


def storages_of(tensor: Tensor, device: str = "") -> list[Storage]:
    """The memory behind a tensor. A wrapper subclass reports a storage that it lacks, so look inside."""
    try:
        device = device or ("cpu" if _is_on_cpu(tensor) else str(device_of(tensor)))
        if device == "meta":
            return []
        is_wrapped = is_wrapper(tensor)
        if (is_wrapped or _read_layout(tensor) is torch.sparse_coo) and (inner := _inner_tensors(tensor)):
            return [storage for part in inner for storage in storages_of(part, device)]
        storage = _C.TensorBase.untyped_storage(tensor)
        if is_wrapped and storage.device.type == "meta":  # a fake tensor
            return []
        device, size = placement(storage) if placement else (device, storage.nbytes())
        shown = min(size, _C.TensorBase.numel(tensor) * _C.TensorBase.element_size(tensor))
        if device.startswith("cuda"):
            size, shown = size + -size % _CUDA_GRAIN, shown + -shown % _CUDA_GRAIN
        return [Storage(storage._cdata, device, size, shown, weakref.ref(storage))]
    except (RuntimeError, AttributeError):  # functorch wrappers, opaque layouts, and a subclass in its constructor
        return []


def tensor_users(tensor: Tensor) -> int:
    """References from C++, of which the Python object is one."""
    return int(_C.TensorBase._use_count(tensor))


def storage_users(storage: Storage) -> int:
    """The tensors that share it, and its Python object."""
    return int(_C._storage_Use_Count(storage.key))


def foreign_address(storage: Storage) -> int | None:
    """Only of memory that torch's allocator may not have made: that of a file, or of a numpy array."""
    held = storage.life()
    return None if held is None or held.resizable() else int(held.data_ptr())


def storage_life(tensor: Tensor) -> weakref.ref[Any] | None:
    """Of the first of `storages_of(tensor)`, which is dearer."""
    if type(tensor) is Tensor:
        with suppress(RuntimeError):  # a sparse tensor, or a functorch wrapper
            return weakref.ref(_C.TensorBase.untyped_storage(tensor))
    return next((storage.life for storage in storages_of(tensor)), None)


def _inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Of a wrapper or a sparse tensor."""
    if is_wrapper(tensor):
        values = [*passive.instance_dict(tensor).values(), *(value for _, value in passive.slots(tensor))]
        return [value for value in values if is_tensor(value) and value is not tensor][:_MOST_INNER_TENSORS]
    alias = _C.TensorBase.detach(tensor)
    return [alias._indices(), alias._values()]


def is_wrapper(tensor: Tensor) -> bool:
    kind = type(tensor)
    if kind is Tensor or kind is nn.Parameter:
        return False
    return passive.class_attribute(kind, "__torch_dispatch__") is not _PLAIN_DISPATCH


def is_first_scalar(tensor: Tensor) -> bool:
    return bool(_C.TensorBase.dim(tensor) == 0 and not _C.TensorBase.storage_offset(tensor))


_slot_names: dict[str, tuple[str, ...]] = {}


def _slots(node: Node) -> tuple[str, ...]:
    if is_custom(node):
        return ("tensors",)
    name = type(node).__name__
    if name not in _slot_names:
        prefix = "_raw_saved_"
        _slot_names[name] = tuple(slot.removeprefix(prefix) for slot in dir(type(node)) if slot.startswith(prefix))
    return _slot_names[name]


def saved_values(node: Node) -> Iterator[tuple[str, object, object]]:
    """(slot, value, unpack hook) for what a node still keeps. No hook runs and no version is checked.

    The raw handles do not keep their node alive, so none may leave this module.
    """
    for slot, handle in _handles(node):
        if (value := handle.data if _SLOTS_SHOW_DATA else saved_slots.tensor_in(handle)) is not None:
            yield slot, value, handle.unpack_hook if _SLOTS_SHOW_DATA else None


def _handles(node: Node) -> Iterator[tuple[str, Any]]:
    for slot in _slots(node):
        try:
            raw = getattr(node, "_raw_saved_" + slot)
        except RuntimeError:  # a freed list of tensors
            continue
        for handle in raw if type(raw) is tuple else (raw,):
            if handle is not None:
                yield slot, handle


def checkpoint_inputs(unpack_hook: object) -> list[object]:
    """A checkpointed region keeps its inputs in its unpack hook's closure."""
    if type(unpack_hook) is not FunctionType or unpack_hook.__module__ != "torch.utils.checkpoint":
        return []
    frames = [cell.cell_contents for cell in unpack_hook.__closure__ or ()]
    inputs = [each for frame in frames for each in getattr(frame, "saved_args", ())]
    return [each.data for each in inputs if type(each) is _C._autograd.SavedTensor]


def unpack_errors(node: Node) -> Iterator[tuple[str, str]]:
    """(slot, message) for each saved value that backward would refuse: freed, or modified in place."""
    hooked = {slot for slot, handle in _handles(node) if _is_packed(handle)}
    for slot in _slots(node):
        if slot not in hooked:
            try:
                getattr(node, "saved_tensors" if is_custom(node) else "_saved_" + slot)
            except RuntimeError as error:
                yield slot, str(error)


def _is_packed(handle: Any) -> bool:
    return handle.unpack_hook is not None if _SLOTS_SHOW_DATA else saved_slots.is_packed(handle)


def is_spent(node: Node) -> bool:
    """A backward has freed what this node saved."""
    return next(saved_values(node), None) is None and next(unpack_errors(node), None) is not None


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: value for name, value in passive.instance_dict(module).get("_parameters", {}).items() if value is not None
    }


def submodules(module: nn.Module) -> dict[str, nn.Module]:
    return {
        name: value for name, value in passive.instance_dict(module).get("_modules", {}).items() if value is not None
    }


def all_parameters(module: nn.Module) -> Iterator[Tensor]:
    """`module.parameters()`, which the user's class may override."""
    return (weight for each in all_modules(module) for weight in own_parameters(each).values())


def all_modules(module: nn.Module) -> Iterator[nn.Module]:
    pending, seen = [module], {id(module)}
    for each in pending:
        yield each
        inner = [child for child in submodules(each).values() if id(child) not in seen]
        seen.update(map(id, inner))
        pending += inner


def in_compiler() -> bool:
    """torch.compile, export or jit.trace is recording the program. It would record our reads of tensors too."""
    if _C._is_tracing() or torch._guards.TracingContext.try_get() is not None:
        return True
    if not _C._len_torch_dispatch_stack():
        return False
    return _C._get_dispatch_mode(_FAKE_MODE) is not None or _C._get_dispatch_mode(_PROXY_MODE) is not None


def has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def anything_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))
