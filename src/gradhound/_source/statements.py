"""What a statement of the user's reads, stores and cuts, from its syntax alone."""

from __future__ import annotations

import ast
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradhound._capture.records import CutReason
from gradhound._source import files
from gradhound._source.syntax import is_in_place, last_name
from gradhound._source.vocabulary import CUTTING_FUNCTIONS, CUTTING_METHODS, FILLERS, METADATA, WHOLE_DTYPES

_NAMESPACES = frozenset({"torch", "th", "nn", "autograd", "copy"})
_METADATA = METADATA | {"size", "dim", "numel"}


class Step(NamedTuple):
    kind: Literal["attribute", "item", "item-by-name"]
    key: object


class Path(NamedTuple):
    """An expression that can be followed without running code: `self.bank`, `levels[fine]`."""

    text: str
    name: str
    steps: tuple[Step, ...]


class Way(NamedTuple):
    """In which a value loses its graph."""

    reason: CutReason
    text: str


class Cutting(NamedTuple):
    """An operation whose result has no graph."""

    how: Way
    operands: tuple[Path, ...]
    of_call: bool  # its operand is, or includes, the result of a call
    part: int | None = None  # the one item of the statement's tuple that it is in


@dataclass(frozen=True)
class Statement:
    first: int
    last: int
    reads: tuple[Path, ...]
    assigns: tuple[Path, ...]
    fills: tuple[Path, ...]  # containers and tensors that it changes in place
    cuttings: tuple[Cutting, ...]
    calls: frozenset[str]
    callees: tuple[Path, ...]
    returns: bool
    is_loop: bool
    is_augmented: bool
    comprehension_variables: frozenset[str]
    freezes: bool  # sets `requires_grad` to something other than True

    @property
    def feeds_itself(self) -> bool:
        return any(path in self.reads for path in self.assigns)


class _SourceFile:
    """Statements that share a line, as in `if done: x = y` or `a(); b()`, are read as one."""

    def __init__(self, file: str) -> None:
        self.constructor_lines: set[int] = set()
        self._first_lines: dict[int, int] = {}
        self._syntax: dict[int, list[ast.stmt]] = {}
        self._statements: dict[int, Statement] = {}
        self.tree = ast.Module([], [])
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse("".join(files.source_lines(file)))
        except (SyntaxError, ValueError, RecursionError):
            return
        for node in _statements_in(self.tree):
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                self.constructor_lines.update(range(node.lineno, (node.end_lineno or 0) + 1))
            self._first_lines.update(dict.fromkeys(range(node.lineno, _last_line(node) + 1), node.lineno))
            self._syntax.setdefault(node.lineno, []).append(node)

    def at(self, line: int) -> Statement | None:
        first = self._first_lines.get(line)
        if first is None:
            return None
        if first not in self._statements:
            self._statements[first] = _read(self._syntax[first])
        return self._statements[first]

    def all(self) -> Iterator[Statement]:
        return (statement for line in self._syntax if (statement := self.at(line)))


_source_file = functools.lru_cache(maxsize=64)(_SourceFile)


def statement_at(file: str, line: int) -> Statement | None:
    return _source_file(file).at(line)


def syntax_of(file: str) -> ast.Module:
    """Empty if the file cannot be read."""
    return _source_file(file).tree


def is_in_constructor(file: str, line: int) -> bool:
    return line in _source_file(file).constructor_lines


def statements_of(file: str) -> Iterator[Statement]:
    return _source_file(file).all()


@functools.lru_cache(maxsize=1024)
def statements_with(text: str, file: str) -> tuple[Statement, ...]:
    """Reading every statement of a large library takes seconds."""
    lines = [number for number, line in enumerate(files.source_lines(file), 1) if text in line or not line.isascii()]
    return tuple({each.first: each for line in lines if (each := statement_at(file, line))}.values())


@functools.lru_cache(maxsize=64)
def self_feeding_names(file: str) -> frozenset[str]:
    """The variables that some statement computes from themselves, as in `total += loss`."""
    return frozenset(path.text for each in statements_of(file) for path in each.assigns if path in each.reads)


def _statements_in(tree: ast.AST) -> Iterator[ast.stmt]:
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.stmt):
            yield node
        pending += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]


def _own_parts(node: ast.stmt) -> list[ast.expr]:
    """The expressions of a simple statement, or of a compound statement's header."""
    if isinstance(node, ast.With | ast.AsyncWith):
        return [part for item in node.items for part in (item.context_expr, item.optional_vars) if part]
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return []
    return [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]


def _last_line(node: ast.stmt) -> int:
    parts = _own_parts(node) if hasattr(node, "body") or isinstance(node, ast.Match) else [node]
    return max([node.lineno, *(part.end_lineno or 0 for part in parts)])


def _read(nodes: list[ast.stmt]) -> Statement:
    parts = [part for node in nodes for part in _own_parts(node)]
    augmented: list[ast.expr] = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    inner = [each for part in parts for each in ast.walk(part)]
    stored = [
        each
        for each in inner
        if isinstance(each, ast.Name | ast.Attribute | ast.Subscript) and isinstance(each.ctx, ast.Store)
    ]
    calls = [each for each in inner if isinstance(each, ast.Call)]
    filled = [each.value for each in stored if isinstance(each, ast.Subscript)]
    filled += [call.func.value for call in calls if isinstance(call.func, ast.Attribute) and _changes(call.func.attr)]
    filled += [keyword.value for call in calls for keyword in call.keywords if keyword.arg == "out"]
    variables = [name for each in inner if isinstance(each, ast.comprehension) for name in ast.walk(each.target)]
    reads = [path for part in parts for path in _paths_read(part)]
    reads += _paths(augmented)
    value = getattr(nodes[0], "value", None)
    members = value.elts if isinstance(value, ast.Tuple) else []
    items = {each: index for index, member in enumerate(members) for each in ast.walk(member)}
    return Statement(
        first=nodes[0].lineno,
        last=max(map(_last_line, nodes)),
        reads=tuple(dict.fromkeys(reads)),
        assigns=_paths(stored),
        fills=_paths(filled),
        cuttings=tuple(cutting._replace(part=items.get(each)) for each in inner if (cutting := _cutting(each))),
        calls=frozenset(last_name(call.func) for call in calls),
        callees=_paths([call.func for call in calls]),
        returns=any(isinstance(each, ast.Return | ast.Yield) for each in (*nodes, *inner)),
        is_loop=all(isinstance(node, ast.For) for node in nodes),
        is_augmented=bool(augmented),
        comprehension_variables=frozenset(each.id for each in variables if isinstance(each, ast.Name)),
        freezes=any(map(_freezes, [*nodes, *calls])),
    )


def _freezes(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and last_name(node.func) == "requires_grad_":
        values = [*node.args, *(keyword.value for keyword in node.keywords)]
    elif isinstance(node, ast.Assign) and last_name(node.targets[0]) == "requires_grad":
        values = [node.value]
    else:
        return False
    return any(_constant(value) is not True for value in values)


def _changes(method: str) -> bool:
    return method in FILLERS or is_in_place(method)


def _path(node: ast.expr) -> Path | None:
    steps, inner = [], node
    while not isinstance(inner, ast.Name):
        if isinstance(inner, ast.Attribute):
            steps.append(Step("attribute", inner.attr))
        elif isinstance(inner, ast.Subscript) and isinstance(inner.slice, ast.Name):
            steps.append(Step("item-by-name", inner.slice.id))
        elif isinstance(inner, ast.Subscript) and (key := _constant(inner.slice)) is not None:
            steps.append(Step("item", key))
        else:
            return None
        inner = inner.value
    return Path(ast.unparse(node), inner.id, tuple(reversed(steps)))


def _constant(node: ast.expr) -> object:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        value = _constant(node.operand)
        return -value if isinstance(value, int) else None
    return node.value if isinstance(node, ast.Constant) else None


def _paths(nodes: list[ast.expr] | list[ast.Name | ast.Attribute | ast.Subscript]) -> tuple[Path, ...]:
    return tuple(path for node in nodes if (path := _path(node)))


def _paths_read(root: ast.AST) -> list[Path]:
    found, pending = [], [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Attribute) and node.attr in _METADATA:
            continue
        path = _path(node) if isinstance(node, ast.expr) else None
        if path is None:
            pending += reversed(list(ast.iter_child_nodes(node)))
            continue
        if isinstance(getattr(node, "ctx", None), ast.Load):
            found.append(path)
        found += [Path(str(step.key), str(step.key), ()) for step in path.steps if step.kind == "item-by-name"]
    return found


def _cutting(node: ast.AST) -> Cutting | None:
    how = None
    operands: list[ast.expr] = []
    if isinstance(node, ast.Attribute) and node.attr == "data":
        how, operands = Way("detached", ".data"), [node.value]
    elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE | ast.Eq):
        how, operands = Way("discrete", "a comparison"), [node.left, *node.comparators]
    elif isinstance(node, ast.Call):
        name, owner = last_name(node.func), getattr(node.func, "value", None)
        is_function = owner is None or last_name(owner) in _NAMESPACES or name == "new_tensor"
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        if is_function and name in CUTTING_FUNCTIONS:
            how, operands = Way(CUTTING_FUNCTIONS[name], f"{ast.unparse(node.func)}(...)"), node.args[:1]
        elif owner and name in CUTTING_METHODS:
            how, operands = Way(CUTTING_METHODS[name], f".{name}()"), [owner]
        elif owner and name in ("to", "type") and any(last_name(each) in WHOLE_DTYPES for each in arguments):
            how, operands = Way("discrete", "an integer cast"), [owner]
    if how is None:
        return None
    of_call = any(isinstance(each, ast.Call) for operand in operands for each in ast.walk(operand))
    return Cutting(how, tuple(path for operand in operands for path in _paths_read(operand)), of_call)
