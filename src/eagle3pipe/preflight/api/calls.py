"""Finds a client's imports of and calls into a library that the library's source cannot satisfy."""

import ast
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from eagle3pipe.errors import Refusal
from eagle3pipe.preflight.api.names import Class, Instance, Missing, Module, Names
from eagle3pipe.preflight.api.scopes import FunctionNode, Imported, Scope, last_name
from eagle3pipe.preflight.api.signatures import signature

log = logging.getLogger(__name__)

# A branch on one of these is the client's own way of supporting several releases.
_ASKS_FIRST = re.compile(r"TYPE_CHECKING|hasattr\(|find_spec\(|signature\(|version", re.IGNORECASE)
_CATCHES = {
    "ImportError": {"ImportError"},
    "ModuleNotFoundError": {"ImportError"},
    "AttributeError": {"AttributeError"},
    "TypeError": {"TypeError"},
    # A catch-all around a call hides the break rather than handles it.
    "Exception": {"ImportError", "AttributeError"},
    "": {"ImportError", "AttributeError"},
}


@dataclass(frozen=True, order=True)
class Mismatch:
    file: Path
    line: int
    problem: str
    error: str  # what Python would raise there
    current: str = ""  # the library's signature today, and where it is

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.problem}" + (
            f"\n    now: {self.current}" if self.current else ""
        )


def check_api(client: Path, library: Path) -> list[Mismatch]:
    """Each is a package's folder, or the folder that holds it."""
    for path in (client, library):
        if not path.exists():
            raise Refusal(f"{path} does not exist. Give the folder of a Python package.")
        if not _python_files(path):
            raise Refusal(f"{path} holds no Python source. Give a package's folder; unzip a wheel first.")
    checker = Checker(client, library)
    if not checker.importers:
        raise Refusal(
            f"Nothing in {client} imports {' or '.join(sorted(checker.library))}. "
            "Give the client first, and the library in a folder named as it is imported."
        )
    return checker.mismatches()


def _python_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] * (path.suffix == ".py")
    found = []
    for folder, inner, files in os.walk(path):
        inner[:] = [name for name in inner if not name.startswith(".") and name != "site-packages"]
        found += [Path(folder, name) for name in files if name.endswith(".py")]
    return found


def _absolute(path: Path) -> Path:
    """A link that gives a folder the name it is imported by is kept."""
    return path.absolute().parent.resolve() / path.name if path.name.isidentifier() else path.resolve()


def _packages(path: Path) -> dict[str, Path]:
    """The top-level names that a path offers, each with its stem."""
    path = _absolute(path)
    if not path.is_dir() or (path / "__init__.py").exists():
        while (path.parent / "__init__.py").exists():
            path = path.parent
        return {path.name: path} if path.is_dir() else {path.stem: path.with_suffix("")}
    inside = [
        file.parent for pattern in ("*/__init__.py", "src/*/__init__.py") for file in path.glob(pattern)
    ]
    return {
        stem.name: stem for stem in [path, *(file.with_suffix("") for file in path.glob("*.py")), *inside]
    }


class Checker:
    def __init__(self, client: Path, library: Path) -> None:
        own, offered = _packages(client), _packages(library)
        # Two checkouts both have `tests`, and one folder may hold both packages.
        self.library = {name: stem for name, stem in offered.items() if name not in own} or offered
        self.names = Names(own | self.library)
        self._client = client

    @cached_property
    def _client_text(self) -> dict[Path, str]:
        return {file: _text(file) for file in _python_files(_absolute(self._client))}

    @cached_property
    def _library_text(self) -> dict[Path, str]:
        stems = self.library.values()
        return {file: _text(file) for stem in stems for file in _python_files(stem)}

    @property
    def importers(self) -> list[Path]:
        pattern = re.compile(rf"\b(from|import)\s[\w., ]*?\b({'|'.join(map(re.escape, self.library))})\b")
        return [file for file, text in self._client_text.items() if pattern.search(text)]

    def mismatches(self, files: list[Path] | None = None) -> list[Mismatch]:
        """In these files of the client, or in all."""
        found: set[Mismatch] = set()
        for file in self._client_text if files is None else files:
            scope = self.names.read(file)
            if scope is None:
                log.warning("%s is not checked: this Python cannot parse it.", file)
                continue
            found.update(self._visit(scope.node, scope))
        return sorted(found)

    def _visit(self, node: ast.AST, scope: Scope) -> Iterator[Mismatch]:
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Lambda():
                body = node.body if isinstance(node.body, list) else [node.body]
                yield from self._visit_all(list(body), scope.child(node))
                returns = node.returns if isinstance(node, FunctionNode) else None
                children = [child for child in children if child not in body and child is not returns]
            case ast.arg():
                return  # annotations are often never evaluated
            case ast.AnnAssign(annotation=annotation):
                children.remove(annotation)
            case ast.If(test) | ast.IfExp(test) if _ASKS_FIRST.search(ast.unparse(test)):
                return
            case ast.BoolOp() if _ASKS_FIRST.search(ast.unparse(node)):
                return
            case ast.Try():
                yield from self._visit_try(node, scope)
                return
            case ast.With([ast.withitem(ast.Call(function, errors))]) if last_name(function) == "suppress":
                caught = _caught(list(errors))
                yield from (found for found in self._visit_all(children, scope) if found.error not in caught)
                return
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                for alias in aliases:
                    try:
                        self.names.imported(Imported(node, alias), scope)
                    except Missing as missing:
                        yield from self._missing(missing, node, alias, scope)
            case ast.Attribute(owner, name, ast.Load()):
                try:
                    self.names.attribute(self.names.evaluate(owner, scope), name)
                except Missing as missing:
                    yield from self._missing(missing, node, None, scope)
            case ast.Call():
                yield from self._bind(node, scope)
        yield from self._visit_all(children, scope)

    def _visit_all(self, nodes: list[ast.AST], scope: Scope) -> list[Mismatch]:
        return [found for node in nodes for found in self._visit(node, scope)]

    def _visit_try(self, node: ast.Try, scope: Scope) -> Iterator[Mismatch]:
        """A fallback is judged in place of the attempt, and only if the attempt fails."""
        found, fell_back = self._visit_all(list(node.body), scope), False
        for handler in node.handlers:
            caught = _caught(handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type])
            if not caught:
                yield from self._visit(handler, scope)
            elif any(m.error in caught for m in found) and not isinstance(handler.body[-1], ast.Raise):
                found, fell_back = [m for m in found if m.error not in caught], True
                yield from self._visit(handler, scope)
        yield from found
        yield from self._visit_all([*([] if fell_back else node.orelse), *node.finalbody], scope)

    def _bind(self, call: ast.Call, scope: Scope) -> Iterator[Mismatch]:
        current = signature(self.names.evaluate(call.func, scope), self.names)
        if current and self._dotted(current.where.file):
            where = f"{self._dotted(current.where.file)}, line {getattr(current.where.node, 'lineno', 1)}"
            for line, problem in current.problems(call):
                yield Mismatch(
                    scope.file, line, f"{current.name} {problem}", "TypeError", f"{current}  [{where}]"
                )

    def _missing(
        self, missing: Missing, node: ast.stmt | ast.expr, alias: ast.alias | None, scope: Scope
    ) -> Iterator[Mismatch]:
        owner, name = missing.owner, missing.name
        if isinstance(owner, Module):
            subject = self._dotted(owner.stem)
        else:
            bases = [base for base in self.names.known_bases(owner.scope) if self._dotted(base.file)]
            subject = bases[0].name if bases else None
        if subject is None or self._set_from_outside(owner, name, imported=alias is not None):
            return
        problem = f"{subject} has no `{name}`"
        if isinstance(owner, Module):
            wanted = alias.name if alias and isinstance(node, ast.ImportFrom) else name
            problem += self._moved(wanted)
        line = (alias or node).lineno
        yield Mismatch(scope.file, line, problem, "ImportError" if alias else "AttributeError")

    def _set_from_outside(self, owner: Module | Class | Instance, name: str, imported: bool) -> bool:
        """Whether some other code, such as a subclass or a patch, may give the owner that attribute."""
        if imported:
            return False
        assigned = rf"\.{name}\s*(:[^=\n]+)?=(?!=)|(set|has)attr\([^,]+,\s*.{name}\b"
        if not isinstance(owner, Module) and not self._dotted(owner.scope.file):
            assigned += rf"|def {name}\b|^\s+{name}\s*[:=]"
        if any(
            re.search(assigned, text, re.MULTILINE) for text in self._client_text.values() if name in text
        ):
            return True
        holder = owner.stem.name if isinstance(owner, Module) else r"(?<!\bself)"
        patched = re.compile(rf"{holder}\.{name}\s*=(?!=)")
        return any(patched.search(text) for text in self._library_text.values() if name in text)

    def _moved(self, name: str) -> str:
        defined = re.compile(rf"^(class|(async )?def) {re.escape(name)}\b", re.MULTILINE)
        homes = [file for file, text in self._library_text.items() if name in text and defined.search(text)]
        return f"; `{name}` is now in {self._dotted(homes[0])}" if len(homes) == 1 else ""

    def _dotted(self, path: Path) -> str | None:
        """The module's name, if it is the library's."""
        stem = path.with_suffix("") if path.suffix == ".py" else path
        roots = [root for root in self.library.values() if stem.is_relative_to(root)]
        if not roots:
            return None
        inner = max(roots, key=lambda root: len(root.parts))
        return ".".join(stem.relative_to(inner.parent).parts).removesuffix(".__init__")


def _caught(errors: list[ast.expr | None] | list[ast.expr]) -> set[str]:
    return {error for node in errors for error in _CATCHES.get(last_name(node), ())}


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
