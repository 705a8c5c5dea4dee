"""Python source as scopes: which statements bind which names. Nothing here is evaluated."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef
_OPENS_SCOPE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


@dataclass(frozen=True)
class Imported:
    statement: ast.Import | ast.ImportFrom
    alias: ast.alias


# A definition, a parameter, an assignment or an import. None: bound in a way that we do not follow.
Binding = FunctionNode | ast.ClassDef | ast.arg | ast.Assign | ast.AnnAssign | Imported | None


class Scope:
    """A module, class or function. The order of its statements is ignored."""

    def __init__(self, node: ast.AST, file: Path, parent: Scope | None = None) -> None:
        self.node = node
        self.file = file
        self.parent = parent
        self._children: dict[ast.AST, Scope] = {}

    @staticmethod
    def read(file: Path) -> Scope | None:
        """None if this interpreter cannot parse the file."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return Scope(ast.parse(file.read_bytes()), file)
        except (OSError, SyntaxError, ValueError, RecursionError):
            return None

    @property
    def name(self) -> str:
        return getattr(self.node, "name", "")

    @property
    def is_class(self) -> bool:
        return isinstance(self.node, ast.ClassDef)

    def child(self, node: ast.AST) -> Scope:
        return self._children.setdefault(node, Scope(node, self.file, self))

    def own_nodes(self) -> Iterator[ast.AST]:
        """Everything in the body, less the insides of nested functions and classes."""
        body = getattr(self.node, "body", [])
        pending = list(reversed(body)) if isinstance(body, list) else [body]
        while pending:
            node = pending.pop()
            yield node
            if not isinstance(node, _OPENS_SCOPE):
                pending += reversed(list(ast.iter_child_nodes(node)))

    @cached_property
    def parameters(self) -> list[ast.arg]:
        if not isinstance(self.node, FunctionNode | ast.Lambda):
            return []
        given = self.node.args
        return [*given.posonlyargs, *given.args, *given.kwonlyargs]

    @cached_property
    def bindings(self) -> dict[str, list[Binding]]:
        """`from x import *` is listed under `*`."""
        found: dict[str, list[Binding]] = {}
        for name, binding in self._bound():
            found.setdefault(name, []).append(binding)
        return found

    def _bound(self) -> Iterator[tuple[str, Binding]]:
        yield from ((parameter.arg, parameter) for parameter in self.parameters)
        if isinstance(self.node, FunctionNode | ast.Lambda):
            yield from ((rest.arg, None) for rest in (self.node.args.vararg, self.node.args.kwarg) if rest)
        assignments: dict[ast.AST, Binding] = {}
        for node in self.own_nodes():
            if isinstance(node, ast.Assign | ast.AnnAssign):
                assignments |= dict.fromkeys(_targets(node), node)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                yield node.id, assignments.get(node)
            elif isinstance(node, FunctionNode | ast.ClassDef):
                if not decorated(node, "overload"):
                    yield node.name, node
            elif isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    yield alias.asname or alias.name.partition(".")[0], Imported(node, alias)
            elif isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
                yield node.name, None
        for node in _statements(self.node):  # names that an inner function rebinds
            if isinstance(node, ast.Nonlocal if self.parent else ast.Global):
                yield from ((name, None) for name in node.names)

    @cached_property
    def instance_attributes(self) -> dict[str, list[tuple[Scope, Binding]]]:
        """Of a class: each `self.name = ...`, with the method that holds it."""
        found: dict[str, list[tuple[Scope, Binding]]] = {}
        for method in (self.child(node) for node in self.own_nodes() if isinstance(node, FunctionNode)):
            assignments: dict[ast.AST, Binding] = {}
            receiver = [parameter.arg for parameter in method.parameters[:1]]
            for node in ast.walk(method.node):
                match node:
                    case ast.Assign() | ast.AnnAssign():
                        assignments |= dict.fromkeys(_targets(node), node)
                    case ast.Attribute(ast.Name(owner), name, ast.Store()) if owner in receiver:
                        found.setdefault(name, []).append((method, assignments.get(node)))
        return found

    @cached_property
    def words(self) -> set[str]:
        """Every name and attribute that is mentioned inside."""
        return {last_name(node) for node in ast.walk(self.node) if isinstance(node, ast.Name | ast.Attribute)}


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    """At any depth. Several times quicker than a walk that also visits expressions."""
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        inner = getattr(node, block, None)
        for statement in inner if isinstance(inner, list) else []:
            yield statement
            yield from _statements(statement)


def _targets(node: ast.Assign | ast.AnnAssign) -> list[ast.expr]:
    return node.targets if isinstance(node, ast.Assign) else [node.target]


def last_name(node: ast.AST | None) -> str:
    """`c` of `a.b.c`, `a.b.c(...)` and `a.b.c[...]`."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name):
            return name
        case ast.Call(inner) | ast.Subscript(inner):
            return last_name(inner)
    return ""


def decorated(node: ast.AST, name: str) -> bool:
    return any(last_name(decorator) == name for decorator in getattr(node, "decorator_list", []))
