"""What a name in the source stands for, through imports, re-exports, assignments and inheritance.

Every answer may be None, which means "cannot be known without running it".
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from eagle3pipe.preflight.api.scopes import Binding, FunctionNode, Imported, Scope, decorated, last_name

# Base classes from outside that add neither a constructor nor attributes of interest.
_EMPTY_BASES = {"object", "ABC", "Generic", "Protocol"}
_ENUMS = {"Enum", "IntEnum", "StrEnum", "Flag", "IntFlag", "str", "int"}
_DYNAMIC_MODULE = {"globals", "locals", "vars", "exec", "__dict__", "__path__", "__class__"}
_DYNAMIC_CLASS = {"setattr", "__setattr__", "__dict__", "vars"}


@dataclass(frozen=True)
class Module:
    stem: Path  # the package's folder, or the file less `.py`


@dataclass(frozen=True)
class Class:
    scope: Scope


@dataclass(frozen=True)
class Instance:
    scope: Scope  # of its class
    exact: bool = True  # False if it is only declared so, and may be of a subclass
    inherited: bool = False  # seen through `super()`


@dataclass(frozen=True)
class Function:
    scope: Scope
    bound: bool = False


@dataclass(frozen=True)
class Outside:
    """Something of a third package, or a builtin."""

    name: str


Value = Module | Class | Instance | Function | Outside | None


class Missing(Exception):
    """`owner` certainly has no `name`."""

    def __init__(self, owner: Module | Class, name: str) -> None:
        self.owner = owner
        self.name = name


class Names:
    def __init__(self, roots: dict[str, Path]) -> None:
        """`roots` gives the stem of each top-level package that can be read."""
        self.roots = roots
        self._scopes: dict[Path, Scope | None] = {}
        self._pending: set[object] = set()  # guards against definitions that refer to each other

    def read(self, file: Path) -> Scope | None:
        if file not in self._scopes:
            self._scopes[file] = Scope.read(file)
        return self._scopes[file]

    def _source(self, module: Module) -> Scope | None:
        package = module.stem / "__init__.py"
        return self.read(package if package.exists() else module.stem.with_name(f"{module.stem.name}.py"))

    def _submodule(self, module: Module, name: str) -> Module | None:
        """Compiled modules count, though nothing is known of their contents."""
        stem = module.stem / name
        files = (
            path for path in module.stem.glob(f"{name}.*") if path.suffix in (".py", ".pyi", ".so", ".pyd")
        )
        return Module(stem) if stem.is_dir() or any(files) else None

    def import_module(self, dotted: str, level: int, scope: Scope) -> Value:
        """Raises Missing."""
        parts = dotted.split(".") if dotted else []
        if level:
            module = Module(scope.file.parents[min(level, len(scope.file.parents)) - 1])
        elif parts[0] in self.roots:
            module = Module(self.roots[parts.pop(0)])
        else:
            return Outside(dotted)
        for part in parts:
            inner = self._submodule(module, part)
            if inner is None:
                source = self._source(module)
                if source and source.words & {"modules", "__path__", "meta_path"}:
                    return None
                raise Missing(module, part)
            module = inner
        return module

    def imported(self, binding: Imported, scope: Scope) -> Value:
        """Raises Missing."""
        statement, alias = binding.statement, binding.alias
        if isinstance(statement, ast.ImportFrom):
            module = self.import_module(statement.module or "", statement.level, scope)
            return module if alias.name == "*" else self.attribute(module, alias.name)
        module = self.import_module(alias.name, 0, scope)
        return module if alias.asname else self.import_module(alias.name.partition(".")[0], 0, scope)

    def evaluate(self, node: ast.AST | None, scope: Scope) -> Value:
        match node:
            case ast.Name(name):
                return self._look_up(name, scope)
            case ast.Attribute(owner, name):
                with suppress(Missing):
                    return self.attribute(self.evaluate(owner, scope), name)
            case ast.Subscript(generic) if isinstance(value := self.evaluate(generic, scope), Class):
                return value
            case ast.Call(ast.Name("super"), []) if scope.parent and scope.parent.is_class:
                return (
                    None if decorated(scope.node, "classmethod") else Instance(scope.parent, inherited=True)
                )
            case ast.Call(function):
                match self.evaluate(function, scope):
                    case Class(made) if not any(
                        "__new__" in base.bindings for base in self.known_bases(made)
                    ):
                        return Instance(made)
                    case Function(called) if isinstance(called.node, ast.FunctionDef) and called.parent:
                        plain = all(last_name(d).endswith("method") for d in called.node.decorator_list)
                        return self._declared(called.node.returns, called.parent) if plain else None
        return None

    def _declared(self, annotation: ast.expr | None, scope: Scope) -> Value:
        match annotation:
            case ast.Constant(str(name)) if name.isidentifier():
                annotation = ast.Name(name)
            case ast.BinOp(left, ast.BitOr(), ast.Constant(None)):
                annotation = left
        value = self.evaluate(annotation, scope)
        return Instance(value.scope, exact=False) if isinstance(value, Class) else None

    def _look_up(self, name: str, scope: Scope) -> Value:
        holder = scope
        while holder.parent and (name not in holder.bindings or (holder.is_class and holder is not scope)):
            holder = holder.parent
        try:
            return self._in_scope(holder, name)
        except LookupError:
            return Outside(name)

    def _in_scope(self, scope: Scope, name: str) -> Value:
        """Raises LookupError if the scope certainly does not bind the name."""
        if (scope, name) in self._pending:
            raise LookupError(name)
        self._pending.add((scope, name))
        try:
            if name in scope.bindings:
                return self._agreed((scope, binding) for binding in scope.bindings[name])
            for star in reversed(scope.bindings.get("*", [])):
                with suppress(Missing, LookupError):
                    module = self.imported(star, scope) if isinstance(star, Imported) else None
                    source = self._source(module) if isinstance(module, Module) else None
                    return self._in_module(source, name) if source else None
            raise LookupError(name)
        finally:
            self._pending.discard((scope, name))

    def _in_module(self, source: Scope, name: str) -> Value:
        try:
            return self._in_scope(source, name)
        except LookupError:
            writes_itself = source.words & _DYNAMIC_MODULE or {"sys", "modules", "__name__"} <= source.words
            if "__getattr__" in source.bindings or writes_itself or name.startswith("__"):
                return None
            raise

    def _agreed(self, bindings: Iterable[tuple[Scope, Binding]]) -> Value:
        """The one value that all bindings give, leaving aside `= None` and imports that fail."""
        values: set[Value] = set()
        for scope, binding in bindings:
            match binding:
                case ast.Assign(value=ast.Constant(None)) | ast.AnnAssign(value=ast.Constant(None)):
                    pass
                case _:
                    with suppress(Missing):
                        values.add(self._value(binding, scope))
        return values.pop() if len(values) == 1 else None

    def _value(self, binding: Binding, scope: Scope) -> Value:
        match binding:
            case Imported():
                return self.imported(binding, scope)
            case ast.ClassDef():
                return Class(scope.child(binding))
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                return Function(scope.child(binding))
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                return self.evaluate(value, scope)
            case ast.AnnAssign(annotation=annotation):
                return self._declared(annotation, scope)
            case ast.arg(name, annotation) if scope.parent:
                if scope.parent.is_class and name == "self" and binding is scope.parameters[0]:
                    return Instance(scope.parent)
                return self._declared(annotation, scope.parent)
        return None

    def attribute(self, owner: Value, name: str) -> Value:
        """Raises Missing."""
        match owner:
            case Outside(outer):
                return Outside(f"{outer}.{name}")
            case Module():
                source = self._source(owner)
                with suppress(LookupError):
                    if source:
                        return self._in_module(source, name) or (
                            None if name in source.bindings else self._submodule(owner, name)
                        )
                inner = self._submodule(owner, name)
                namespace = owner.stem.is_dir() and not any(owner.stem.glob("__init__.*"))
                if inner is None and (namespace or (source and (source, name) not in self._pending)):
                    raise Missing(owner, name)
                return inner
            case Class() | Instance():
                return self._member(owner, name)
        return None

    def _member(self, owner: Class | Instance, name: str) -> Value:
        lineage = self.lineage(owner.scope)
        known = self.known_bases(owner.scope)
        if isinstance(owner, Instance) and owner.inherited:
            lineage = lineage[1:]
        elif assigned := [pair for base in known for pair in base.instance_attributes.get(name, [])]:
            if (owner, name) in self._pending or any(name in base.bindings for base in known):
                return None
            self._pending.add((owner, name))
            try:
                return self._agreed(assigned)
            finally:
                self._pending.discard((owner, name))
        for base in lineage:
            if not isinstance(base, Scope):
                if not (base and base.name.rpartition(".")[2] in _ENUMS and name.isupper()):
                    return None
            elif name in base.bindings:
                with suppress(LookupError):
                    return _as_member(self._in_scope(base, name), base, isinstance(owner, Instance))
                return None
        if (isinstance(owner, Instance) and not owner.exact) or name.startswith("__") or name == "mro":
            return None
        if any(map(_makes_attributes, known)):
            return None
        raise Missing(Class(owner.scope), name)

    def lineage(self, scope: Scope) -> list[Scope | Outside | None]:
        """A class and its ancestors, in the order in which attributes are sought."""
        assert isinstance(scope.node, ast.ClassDef) and scope.parent
        if scope in self._pending:
            return [None]
        self._pending.add(scope)
        try:
            order: list[Scope | Outside | None] = [scope]
            for node in scope.node.bases:
                base = self.evaluate(node, scope.parent)
                if isinstance(base, Class):
                    order += self.lineage(base.scope)
                elif last_name(node) not in _EMPTY_BASES:
                    order.append(base if isinstance(base, Outside) else None)
        finally:
            self._pending.discard(scope)
        # An ancestor of several bases comes after all of them.
        return [base for at, base in enumerate(order) if base is None or base not in order[at + 1 :]]

    def known_bases(self, scope: Scope) -> list[Scope]:
        return [base for base in self.lineage(scope) if isinstance(base, Scope)]


def _as_member(value: Value, holder: Scope, on_instance: bool) -> Value:
    if not isinstance(value, Function):
        return value
    node = value.scope.node
    if value.scope.parent is not holder or not isinstance(node, FunctionNode):
        return None
    if any("property" in last_name(decorator) for decorator in node.decorator_list):
        return None
    bound = decorated(node, "classmethod") or (on_instance and not decorated(node, "staticmethod"))
    return Function(value.scope, bound)


def has_metaclass(scope: Scope) -> bool:
    keywords = getattr(scope.node, "keywords", [])
    return any(keyword.arg == "metaclass" and last_name(keyword.value) != "ABCMeta" for keyword in keywords)


def _makes_attributes(scope: Scope) -> bool:
    """Whether a class can have attributes that its body does not show."""
    decorators = {last_name(decorator) for decorator in getattr(scope.node, "decorator_list", [])}
    return bool(
        scope.bindings.keys() & {"__getattr__", "__getattribute__"}
        or scope.words & _DYNAMIC_CLASS
        or decorators - {"dataclass", "final"}
        or has_metaclass(scope)
    )
