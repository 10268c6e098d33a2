"""How a program's source adds to a collection, and whether it can use all that it has added."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator, Sequence

from gradhound._source import syntax
from gradhound._source.statements import syntax_of

_ADDING_ONE = ("append", "appendleft", "add")
_SAME_ENTRIES = frozenset({"values", "items", "enumerate", "zip", "sorted", "reversed", "list"})
_CHOOSING_ONE = frozenset({"len", "max", "min", "print", "bool", "sort", "keys", "index"})
_COMPREHENSIONS = syntax.Comprehension | ast.DictComp


def loop_variable(site: Sequence[tuple[str, int, str]], step: Sequence[tuple[str, int, str]]) -> str:
    """`fold`, if the last line of `site` adds one entry in each turn of a `for fold in ...` that has `step` in it."""
    for depth, (file, line, _) in enumerate(reversed(site)):
        statements = [*_statements_around(syntax_of(file), line)][::-1]
        if not statements or not (depth or _adds_one(statements[0])):
            return ""
        for outer in statements[1:]:
            if isinstance(outer, ast.For):
                names = [name for each in syntax.targets(outer) if (name := syntax.last_name(each).strip("_"))]
                lines = range(outer.lineno, (outer.end_lineno or 0) + 1)
                return names[0] if names and any(each[0] == file and each[1] in lines for each in step) else ""
            if isinstance(outer, syntax.Function):
                break
            if not isinstance(outer, ast.With):
                return ""
    return ""


def _statements_around(node: ast.AST, line: int) -> Iterator[ast.stmt]:
    """Outermost first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and child.lineno <= line <= (child.end_lineno or 0):
            yield child
            yield from _statements_around(child, line)
            return


def _adds_one(statement: ast.stmt) -> bool:
    return bool(syntax.calls(statement, *_ADDING_ONE)) or any(
        isinstance(each, ast.Subscript) for each in syntax.targets(statement)
    )


@functools.lru_cache(maxsize=64)
def may_use_every_entry(files: tuple[str, ...], name: str, field: str | None = None) -> bool:
    """As an ensemble uses its models. False if the source only fills `name`, reports on it, and picks one entry.

    `field` is the key or attribute of an entry that leads to what matters, if it has a name."""
    return _Uses([syntax_of(file) for file in files], field).of_name(name)


class _Uses:
    def __init__(self, trees: list[ast.Module], field: object) -> None:
        self._field = field
        nodes = (node for tree in trees for node in ast.walk(tree))
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._followed: set[str] = set()

    def of_name(self, name: str) -> bool:
        """Of a variable or an attribute, or of what a function of that name returns."""
        if name in self._followed:
            return False
        self._followed.add(name)
        named = (each for each in self._parents if syntax.last_name(each) == name)
        reads = [each for each in named if isinstance(getattr(each, "ctx", None), ast.Load)]
        return any(map(self._of_value, reads))

    def _around(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def _of_value(self, node: ast.AST) -> bool:
        parent = self._parents[node]
        match parent:
            case ast.Call(func) if func is node:
                return self._of_value(parent)
            case ast.Call() | ast.Attribute():
                name = syntax.last_name(getattr(parent, "func", parent))
                return self._of_value(parent) if name in _SAME_ENTRIES else name not in _CHOOSING_ONE | syntax.FILLERS
            case ast.Subscript(_, ast.Slice()):
                return self._of_value(parent)
            case ast.Subscript(_, index, context):
                is_in_loop = any(isinstance(each, syntax.Loop | _COMPREHENSIONS) for each in self._around(parent))
                return isinstance(context, ast.Load) and is_in_loop and any(map(syntax.last_name, ast.walk(index)))
            case ast.For(target) | ast.comprehension(target):
                return self._of_entries(target, parent if isinstance(parent, ast.For) else self._parents[parent])
            case ast.Return():
                function = next(each for each in self._around(parent) if isinstance(each, syntax.Function))
                return self.of_name(function.name)
            case ast.Assign([ast.Name() | ast.Attribute() as target]):
                return self.of_name(syntax.last_name(target))
        return not isinstance(parent, ast.If | ast.Compare | ast.UnaryOp | ast.Expr)

    def _of_entries(self, target: ast.expr, loop: ast.AST) -> bool:
        """The loop does more with its entries than read their other fields, or print them."""
        variables = {syntax.last_name(each) for each in ast.walk(target)}
        for node in ast.walk(loop):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in variables:
                field = syntax.field_of(self._parents[node])
                is_other_field = self._field is not None and field is not None and field[1] != self._field
                is_other_field &= not self._is_called(self._parents[node])
                if not (is_other_field or isinstance(self._parents[node], ast.FormattedValue)):
                    return True
        return False

    def _is_called(self, node: ast.AST) -> bool:
        return getattr(self._parents[node], "func", None) is node
