"""Finds a client's imports of and calls into a library that the library's source cannot satisfy.

ty finds them, among much else. This keeps those that concern the library and are sure to raise.
"""

import ast
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from eagle3pipe.apicheck.ty_server import Definition, Diagnostic, TyFailed, TyServer, start_ty
from eagle3pipe.system.errors import Refusal

log = logging.getLogger(__name__)

_MISSING = ("import-not-found", "missing-module-member", "missing-attribute")
_CALLS = {
    "missing-argument": "requires `{name}`, which is not given",
    "unknown-argument": "takes no keyword `{name}`",
    "positional-only-parameter-as-kwarg": "takes no keyword `{name}`",
    "parameter-already-assigned": "is given `{name}` both by position and by name",
    "too-many-positional-arguments": "takes at most {most} positional arguments, and is given {given}",
}
# With these, a module or class can have members that its source does not show.
_MAKES_MODULES = re.compile(r"sys\.(modules|meta_path)|__path__")
_MAKES_NAMES = re.compile(r"globals\(\)|sys\.modules\[__name__\]|def __getattr__\((?!self|cls)")
_OUTSIDE_STAR = re.compile(r"from (\w+)[\w.]* import \*")
_MAKES_ATTRIBUTES = re.compile(r"setattr|__dict__|\bvars\(")
# Where each failure is, as the nodes from the module down to it, and what Python would raise there.
Failures = list[tuple[list[ast.AST], str]]

_ASKS_FIRST = re.compile(r"TYPE_CHECKING|hasattr\(|find_spec\(|signature\(|version", re.IGNORECASE)
_CATCHES = {
    "ImportError": {"ImportError"},
    "ModuleNotFoundError": {"ImportError"},
    "AttributeError": {"AttributeError"},
    "TypeError": {"TypeError"},
    # A catch-all around a call hides the break rather than handles it.
    "Exception": {"ImportError", "AttributeError"},
}


@dataclass(frozen=True, order=True)
class Mismatch:
    file: Path
    line: int
    problem: str
    error: str  # what Python would raise there
    current: str = ""  # the library's signature today, and where it is

    def __str__(self) -> str:
        now = f"\n    now: {self.current}" if self.current else ""
        return f"{self.file}:{self.line}: {self.problem}{now}"


def check_api(client: Path, library: Path) -> list[Mismatch]:
    """`find_mismatches`, for paths that the user typed."""
    for path in (client, library):
        if not path.exists():
            raise Refusal(f"{path} does not exist.", "Give the folder of a Python package.")
        if not _python_files(path):
            raise Refusal(f"{path} holds no Python source.", "Give a package's folder; unzip a wheel first.")
    names = _library_packages(client, library)
    if not _importers(client, names):
        raise Refusal(
            f"Nothing in {client} imports {' or '.join(sorted(names))}.",
            "Give the client first, and the library in a folder named as it is imported.",
        )
    try:
        return find_mismatches(client, library)
    except TyFailed as reason:
        raise Refusal(str(reason), "Install the tested ty with `pip install ty==1.5.0`.") from None


def find_mismatches(client: Path, library: Path, importers_only: bool = False) -> list[Mismatch]:
    """Each is a package's folder, or the folder that holds it. Raises TyFailed if ty is absent or fails."""
    offered = _library_packages(client, library)
    packages = _packages(client) | offered
    found: set[Mismatch] = set()
    with start_ty(packages) as ty:
        comparison = _Comparison(ty, client, offered)
        for file in _importers(client, offered) if importers_only else _python_files(client):
            found.update(comparison.mismatches(file, _linked(file, packages, ty.root)))
    return sorted(found)


def show_mismatches(mismatches: list[Mismatch], most: int = 10) -> str:
    lines = [str(mismatch) for mismatch in mismatches[:most]]
    if len(mismatches) > most:
        lines.append(f"and {len(mismatches) - most} more; `eagle3pipe check-api` lists all.")
    return "\n".join(lines)


def _absolute(path: Path) -> Path:
    """A link that gives a folder the name it is imported by is kept."""
    return path.absolute().parent.resolve() / path.name if path.name.isidentifier() else path.resolve()


def _python_files(path: Path) -> list[Path]:
    path = _absolute(path)
    found = [path] if path.suffix == ".py" and path.is_file() else []
    for folder, inner, files in os.walk(path):
        inner[:] = [name for name in inner if not name.startswith(".") and name != "site-packages"]
        found += [Path(folder, name) for name in files if name.endswith(".py")]
    return found


def _packages(path: Path) -> dict[str, Path]:
    """The top-level names that a path offers, each with its folder or file."""
    path = _absolute(path)
    if path.is_file() or (path / "__init__.py").exists():
        while (path.parent / "__init__.py").exists():
            path = path.parent
        return {path.name.removesuffix(".py"): path}
    inside = [file.parent for file in (*path.glob("*/__init__.py"), *path.glob("src/*/__init__.py"))]
    return {found.name.removesuffix(".py"): found for found in (path, *path.glob("*.py"), *inside)}


def _library_packages(client: Path, library: Path) -> dict[str, Path]:
    own, offered = _packages(client), _packages(library)
    # Two checkouts both have `tests`, and one folder may hold both packages.
    return {name: path for name, path in offered.items() if name not in own} or offered


def _importers(client: Path, names: dict[str, Path]) -> list[Path]:
    pattern = re.compile(rf"\b(from|import)\s[\w., ]*?\b({'|'.join(map(re.escape, names))})\b")
    return [file for file in _python_files(client) if pattern.search(_text(file))]


def _linked(file: Path, packages: dict[str, Path], root: Path) -> Path:
    """The file's path for ty, inside the innermost package that holds it."""
    holders = [path for path in packages.values() if file.is_relative_to(path)]
    return root / file.relative_to(max(holders, key=lambda path: len(path.parts)).parent) if holders else file


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _path_to(item: Diagnostic, node: ast.AST) -> list[ast.AST]:
    """The nodes from this one down to the one that the diagnostic is about."""
    for inner in ast.iter_child_nodes(node):
        if getattr(inner, "end_lineno", item.end[0]) < item.end[0]:
            continue
        path = _path_to(item, inner)
        if len(path) > 1 or _spans(inner, item):
            return [node, *path]
    return [node]


def _spans(node: ast.AST, item: Diagnostic) -> bool:
    if not isinstance(node, ast.expr | ast.stmt | ast.alias | ast.keyword):
        return False
    return (node.lineno, node.col_offset) <= item.start and item.end <= (node.end_lineno, node.end_col_offset)


class _Comparison:
    """Turns ty's diagnostics into mismatches, or drops them."""

    def __init__(self, ty: TyServer, client: Path, library: dict[str, Path]) -> None:
        self.ty, self.client, self.library = ty, client, library

    @cached_property
    def client_text(self) -> str:
        return "\n".join(map(_text, _python_files(self.client)))

    @cached_property
    def library_texts(self) -> dict[Path, str]:
        return {file: _text(file) for path in self.library.values() for file in _python_files(path)}

    def mismatches(self, shown: Path, file: Path) -> list[Mismatch]:
        try:
            tree = self.ty.parse(file)
        except SyntaxError:
            log.warning("%s is not checked: this Python cannot parse it.", shown)
            return []
        found = []
        for item in self.ty.diagnostics(file):
            if item.rule in _CALLS:
                path = _path_to(item, tree)
                for line, problem, current in self._bad_call(file, item, path):
                    found.append((path, Mismatch(shown, line, problem, "TypeError", current)))
            elif item.rule in _MISSING:
                path = _path_to(item, tree)
                error = "AttributeError" if item.rule == "missing-attribute" else "ImportError"
                for line, absent in self._absent(file, item, path):
                    if absent:
                        found.append((path, Mismatch(shown, line, absent, error)))
        failures = [(path, mismatch.error) for path, mismatch in found]
        return [mismatch for path, mismatch in found if not _is_guarded(path, mismatch.error, failures)]

    def _in_library(self, found: Definition) -> bool:
        return self.ty.module(found.file).partition(".")[0] in self.library

    def _bad_call(self, file: Path, item: Diagnostic, path: list[ast.AST]) -> Iterator[tuple[int, str, str]]:
        """For each fault of the call: its line, the problem, and the signature that the library has."""
        # A missing argument is marked on the whole call, the others on one of its arguments.
        call = path[-1] if item.rule == "missing-argument" else path[-2]
        if not isinstance(call, ast.Call):
            return
        callee = self.ty.definition(file, call.func)
        source = self._signature_source(callee, item.message) if callee else None
        if callee is None or source is None or not self._in_library(source):
            return
        name = callee.node.name
        if not isinstance(callee.node, ast.ClassDef) or source.node.name == "__call__":
            name = self._qualified_name(source)
        where = f"{self.ty.module(source.file)}, line {source.node.lineno}"
        current = f"{name}({self.ty.parameters(file, call)})  [{where}]"
        if counts := re.search(r"expected (\d+), got (\d+)", item.message):
            given = sum(not isinstance(argument, ast.Starred) for argument in call.args)
            most = int(counts[1]) - max(int(counts[2]) - given, 0)  # ty counts `self` in both
            yield call.lineno, f"{name} {_CALLS[item.rule].format(most=most, given=given)}", current
            return
        for parameter in re.findall(r"`(\w+)`", item.message.partition(" of ")[0]):
            yield item.start[0], f"{name} {_CALLS[item.rule].format(name=parameter)}", current

    def _qualified_name(self, function: Definition) -> str:
        for node in ast.walk(self.ty.parse(function.file)):
            if isinstance(node, ast.ClassDef) and function.node in node.body:
                return f"{node.name}.{function.node.name}"
        return function.node.name

    def _signature_source(self, callee: Definition, message: str) -> Definition | None:
        """A function itself; for a class, the method that ty names, or else the class with the fields."""
        if not isinstance(callee.node, ast.ClassDef):
            return callee
        classes = self.ty.class_and_bases(callee)
        decorated = next((base for base in classes if base.node.decorator_list), None)
        if method := re.search(r"`(\w+)\.(__\w+__)`", message):
            for base in classes:
                for node in base.node.body:
                    if isinstance(node, ast.FunctionDef) and (base.node.name, node.name) == method.groups():
                        return Definition(base.file, node)
            return None if decorated else callee  # a decorator may write the constructor
        return decorated or callee

    def _absent(self, file: Path, item: Diagnostic, path: list[ast.AST]) -> Iterator[tuple[int, str | None]]:
        """For each name that ty misses: its line, and the problem unless the name may exist after all."""
        names = re.findall(r"`([^`]+)`", item.message)
        match path[-1]:
            case ast.ImportFrom(names=aliases, level=0) if item.rule == "import-not-found":
                yield from ((alias.lineno, self._not_a_module(names[0], alias.name)) for alias in aliases)
            case ast.alias(lineno=line) if item.rule == "import-not-found":
                yield line, self._not_a_module(names[0])
            case ast.alias(name, lineno=line):
                yield line, self._not_in_module(names[0], name, _MAKES_NAMES)
            case ast.Attribute(_, name, ast.Load(), lineno=line):
                if item.message.startswith("Module "):
                    problem = self._not_in_module(names[0], name, _MAKES_NAMES)
                    holder = names[0].rpartition(".")[2]
                else:
                    owner = self._exact_class(file, item, path)
                    problem = self._not_in_class(owner, name) if owner else None
                    holder = r"(?<!\bself)"
                if problem and not self._is_patched(holder, name):
                    yield line, problem

    def _not_a_module(self, dotted: str, wanted: str = "") -> str | None:
        module, *parts = dotted.split(".")
        for part in parts:
            if not self._has_submodule(module, part):
                return self._not_in_module(module, part, _MAKES_MODULES, wanted)
            module += f".{part}"
        return None

    def _has_submodule(self, module: str, name: str) -> bool:
        """Compiled ones count, which ty does not see."""
        folder = self.ty.root.joinpath(*module.split("."))
        return (folder / name).is_dir() or any(f.suffix in (".py", ".so") for f in folder.glob(f"{name}.*"))

    def _not_in_module(
        self, module: str, name: str, dynamic: re.Pattern[str], wanted: str = ""
    ) -> str | None:
        if module.partition(".")[0] not in self.library or self._has_submodule(module, name):
            return None
        stem = self.ty.root.joinpath(*module.split("."))
        for file in filter(Path.exists, (stem / "__init__.py", stem.with_suffix(".py"))):
            try:
                code = ast.unparse(self.ty.parse(file))
            except SyntaxError:
                return None
            if dynamic.search(code) or set(_OUTSIDE_STAR.findall(code)) - set(self.library):
                return None
        return f"{module} has no `{name}`{self._moved(wanted or name)}"

    def _moved(self, name: str) -> str:
        defined = re.compile(rf"^(class|(async )?def) {re.escape(name)}\b", re.MULTILINE)
        homes = [file for file, text in self.library_texts.items() if name in text and defined.search(text)]
        if len(homes) != 1:
            return ""
        return f"; `{name}` is now in {self.ty.module(_linked(homes[0], self.library, self.ty.root))}"

    def _exact_class(self, file: Path, item: Diagnostic, path: list[ast.AST]) -> Definition | None:
        """The class of an attribute's owner. None if it is only declared so, and may be a subclass."""
        match path[-1]:
            case ast.Attribute(ast.Name("self") | ast.Call(ast.Name("super"))):
                classes = [node for node in path if isinstance(node, ast.ClassDef)]
                return Definition(file, classes[-1]) if classes else None
            case ast.Attribute(ast.Call(function)):
                found = self.ty.definition(file, function)
                return found if found and isinstance(found.node, ast.ClassDef) else None
            case ast.Attribute(owner) if found := self.ty.definition(file, owner):
                made = rf"{re.escape(ast.unparse(owner))}(: [^=\n]+)? = [\w.]*\b{found.node.name}\("
                return found if item.message.startswith("Class ") or re.search(made, _text(file)) else None
        return None

    def _not_in_class(self, owner: Definition, name: str) -> str | None:
        classes = self.ty.class_and_bases(owner)
        base = next(filter(self._in_library, classes), None)
        if base is None or any(_MAKES_ATTRIBUTES.search(ast.unparse(each.node)) for each in classes):
            return None
        # A client's mixin may use what only its subclasses define.
        if base != owner and re.search(rf"def {name}\b|^\s+{name}\s*[:=]", self.client_text, re.MULTILINE):
            return None
        return f"{base.node.name} has no `{name}`"

    def _is_patched(self, holder: str, name: str) -> bool:
        """Whether the client or the library may set this attribute from outside."""
        by_client = rf"\.{name}\s*(:[^=\n]+)?=(?!=)|(set|has)attr\([^,]+,\s*.{name}\b"
        by_library = re.compile(rf"{holder}\.{name}\s*=(?!=)")
        texts = (text for text in self.library_texts.values() if f".{name}" in text)
        return bool(re.search(by_client, self.client_text)) or any(map(by_library.search, texts))


def _is_guarded(path: list[ast.AST], error: str, failures: Failures) -> bool:
    """Whether the code is prepared for this failure, as code that supports several releases is.

    `failures` are all of the file's: a fallback counts only if the attempt before it fails.
    """
    for outer, inner in pairwise(path):
        match outer:
            case ast.If(test) | ast.IfExp(test) | (ast.BoolOp() as test):
                guarded = bool(_ASKS_FIRST.search(ast.unparse(test)))
            case ast.With(
                [ast.withitem(ast.Call(ast.Name("suppress") | ast.Attribute(_, "suppress"), kinds))]
            ):
                guarded = any(error in _caught(kind) for kind in kinds)
            case ast.Try(body, handlers, otherwise):
                raised = {kind for nodes, kind in failures if any(node in body for node in nodes)}
                if isinstance(inner, ast.ExceptHandler):
                    guarded = bool(_caught(inner.type)) and not raised & _survived([inner])
                elif inner in otherwise:
                    guarded = bool(raised & _survived(handlers))
                else:
                    guarded = inner in body and error in _survived(handlers)
            case _:  # annotations are often never evaluated
                guarded = inner in (getattr(outer, "annotation", None), getattr(outer, "returns", None))
        if guarded:
            return True
    return False


def _survived(handlers: list[ast.ExceptHandler]) -> set[str]:
    lasting = (handler for handler in handlers if not isinstance(handler.body[-1], ast.Raise))
    return {error for handler in lasting for error in _caught(handler.type)}


def _caught(kinds: ast.expr | None) -> set[str]:
    names = re.findall(r"\w+", ast.unparse(kinds)) if kinds else ["Exception"]
    return {error for name in names for error in _CATCHES.get(name, ())}
