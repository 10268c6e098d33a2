"""What was wrong with an operation's arguments, from the values that its node has saved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradhound._capture.records import Operation, Problem
from gradhound._watcher.probes.numerics.readings import type_name
from gradhound._watcher.probes.numerics.step_graph import named
from gradhound._watcher.runtime import torch_api
from gradhound._watcher.runtime.torch_api import Node

Test = tuple[Problem, str, Callable[[Tensor], Tensor]]
"""A problem, the saved value that shows it, and where."""

_LOG: tuple[Test, ...] = (("negative", "self", lambda x: x < 0), ("zero", "self", lambda x: x == 0))
_UNIT_RANGE: tuple[Test, ...] = (("out-of-range", "self", lambda x: x.abs() > 1),)
_BY_ARGUMENT: dict[str, tuple[Test, ...]] = {
    **dict.fromkeys(("Log", "Log2", "Log10"), _LOG),
    "Log1P": (("negative", "self", lambda x: x < -1), ("zero", "self", lambda x: x == -1)),
    **dict.fromkeys(("Div", "Remainder", "Fmod"), (("zero", "other", lambda x: x == 0),)),
    **dict.fromkeys(("Acos", "Asin"), _UNIT_RANGE),
    **dict.fromkeys(("Atanh", "Erfinv"), (("out-of-range", "self", lambda x: x.abs() >= 1),)),
    "Acosh": (("out-of-range", "self", lambda x: x < 1),),
    "Logit": (("out-of-range", "self", lambda x: (x <= 0) | (x >= 1)),),
    **dict.fromkeys(("Sinh", "Cosh"), (("overflow", "self", lambda x: x.cosh().isinf()),)),
    **dict.fromkeys(("NllLoss", "NllLoss2D"), (("no-labels", "total_weight", lambda x: x == 0),)),
}
# These save only their result, so they count only if nothing before them explains it.
_BY_RESULT: dict[str, tuple[Test, ...]] = {
    "Sqrt": (("negative", "result", torch.isnan),),
    "Rsqrt": (("negative", "result", torch.isnan), ("zero", "result", torch.isinf)),
    "Reciprocal": (("zero", "result", torch.isinf),),
    **dict.fromkeys(("Exp", "Expm1", "Exp2", "Pow", "Prod", "Cumprod"), (("overflow", "result", torch.isinf),)),
    "CtcLoss": (("too-short", "result0", torch.isinf),),
}
MAKE_NAN: tuple[Problem, ...] = ("negative", "out-of-range", "empty", "no-labels", "one-value")


def saved_in(node: Node) -> dict[str, Tensor]:
    values = ((slot, torch_api.own_values(value)) for slot, value, _ in torch_api.saved_values(node))
    return {slot: value for slot, value in values if value is not None}


def _first(node: Node, tests: tuple[Test, ...], saved: dict[str, Tensor]) -> Operation | None:
    for problem, slot, test in tests:
        if (values := saved.get(slot)) is not None and (count := int(test(values).sum())):
            return replace(named(node), problem=problem, count=count, total=values.numel(), dtype=type_name(values))
    return None


def by_arguments(node: Node) -> Operation | None:
    operation, saved = named(node), saved_in(node)
    name = operation.name
    if name.startswith("NllLoss") and node._saved_reduction != 1:  # only the mean divides
        return None
    if name in ("Mean", "MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"):
        return replace(operation, problem="empty") if _is_over_nothing(node) else None
    if name in ("Std", "Var") and (values := saved.get("self")) is not None:
        correction = 1 if node._saved_correction is None else node._saved_correction
        is_short = values.numel() <= correction * max(1, torch_api.output_size(node))
        return replace(operation, problem="one-value") if is_short else None
    if (
        name == "Pow"
        and "exponent" not in saved
        and isinstance(power := getattr(node, "_saved_exponent", None), int | float)
    ):
        return _first(node, _of_power(power), saved)
    return _first(node, _BY_ARGUMENT.get(name, ()), _counts_in(node) | saved)


def _counts_in(node: Node) -> dict[str, Tensor]:
    """A divisor is often an integer, as `mask.sum()` and `len(rows)` are."""
    tensors = ((slot, value) for slot, value, _ in torch_api.saved_values(node) if type(value) is Tensor)
    return {slot: value for slot, value in tensors if not (value.is_floating_point() or value.is_complex())}


def _of_power(power: float) -> tuple[Test, ...]:
    return (
        ("negative", "self", lambda x: (x < 0) & (power != int(power))),
        ("zero", "self", lambda x: (x == 0) & (power < 0)),
        ("overflow", "self", lambda x: x.isfinite() & x.pow(power).isinf()),
    )


def _is_over_nothing(node: Any) -> bool:
    if hasattr(node, "_saved_self_sym_numel"):
        return bool(node._saved_self_sym_numel == 0 and torch_api.output_size(node))
    values = (each for _, each, _ in torch_api.saved_values(node) if torch_api.is_tensor(each))
    return node._saved_reduction == 1 and any(not each.numel() for each in values)


def by_result(node: Node) -> Operation | None:
    return _first(node, _BY_RESULT.get(named(node).name, ()), saved_in(node))


def in_backward(name: str) -> Problem:
    """Why the derivative of an operation with a finite result may not be."""
    if name in (
        "Sqrt",
        "Rsqrt",
        "Reciprocal",
        "Div",
        "Log",
        "Log2",
        "Log10",
        "Pow",
        "Atan2",
        "Xlogy",
        "Hypot",
        "Angle",
    ):
        return "zero"
    if name in ("Acos", "Asin", "Atanh", "Acosh"):
        return "at-edge"
    if name in ("Logsumexp", "Logaddexp", "Logcumsumexp", "Softmax", "LogSoftmax"):
        return "masked-row"
    problems: dict[str, Problem] = {"Std": "all-equal", "Exp": "overflow", "CtcLoss": "too-short"}
    problems |= dict.fromkeys(("LinalgEigh", "LinalgEig", "LinalgSvd"), "repeated")
    return problems.get(name, "unknown")
