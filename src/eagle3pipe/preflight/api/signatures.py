"""What a function or class accepts, and what is wrong with a call of it."""

import ast
import re
from dataclasses import dataclass, replace
from typing import Literal

from eagle3pipe.preflight.api.names import Class, Function, Names, Outside, Value, has_metaclass
from eagle3pipe.preflight.api.scopes import FunctionNode, Scope, decorated, last_name

# Decorators from outside that leave the parameters as they are. Any other may add or supply some.
_HARMLESS = {
    *("staticmethod", "classmethod", "abstractmethod", "override", "final", "deprecated", "total_ordering"),
    *("cache", "lru_cache", "contextmanager", "asynccontextmanager", "runtime_checkable"),
    *("no_grad", "inference_mode", "compile"),
}
_BASES_WITH_FIELDS = {"NamedTuple", "Struct", "BaseModel"}
# With any of these, pydantic takes keywords other than the fields' names.
_OTHER_KEYWORDS = re.compile(
    r"alias(_generator)?=|extra\W+allow|root_validator|model_validator\(mode=.(?!after)"
)


@dataclass(frozen=True)
class Parameter:
    name: str
    required: bool
    positional: bool = True
    keyword: bool = True


@dataclass(frozen=True)
class Signature:
    name: str
    where: Scope  # of the definition
    parameters: list[Parameter]
    more_positional: bool = False
    more_keywords: bool = False

    def __str__(self) -> str:
        def shown(wanted: tuple[bool, bool]) -> list[str]:
            chosen = (p for p in self.parameters if (p.positional, p.keyword) == wanted)
            return [p.name if p.required else f"{p.name}=..." for p in chosen]

        first, last = shown((True, False)), shown((False, True))
        star = ["*args"] if self.more_positional else ["*"] * bool(last)
        parts = [*first, *["/"] * bool(first), *shown((True, True)), *star, *last]
        return f"{self.name}({', '.join(parts + ['**kwargs'] * self.more_keywords)})"

    def problems(self, call: ast.Call) -> list[tuple[int, str]]:
        """Each with its line. What `*args` or `**kwargs` at the call might supply counts as supplied."""
        slots = [p.name for p in self.parameters if p.positional]
        count = sum(not isinstance(argument, ast.Starred) for argument in call.args)
        named = {p.name for p in self.parameters if p.keyword}
        found = []
        if count > len(slots) and not self.more_positional:
            found.append(
                (call.lineno, f"takes at most {len(slots)} positional arguments, and is given {count}")
            )
        for keyword in call.keywords:
            if keyword.arg in named and keyword.arg in slots[:count]:
                found.append((keyword.lineno, f"is given `{keyword.arg}` both by position and by name"))
            elif keyword.arg and keyword.arg not in named and not self.more_keywords:
                found.append((keyword.lineno, f"takes no keyword `{keyword.arg}`"))
        given = set(slots[:count] if count == len(call.args) else slots)
        for keyword in call.keywords:
            given |= named & {keyword.arg} if keyword.arg else named
        absent = [p.name for p in self.parameters if p.required and p.name not in given]
        return found + [(call.lineno, f"requires `{name}`, which is not given") for name in absent]


def signature(value: Value, names: Names) -> Signature | None:
    if isinstance(value, Class):
        return _constructor(value.scope, names)
    return _of_function(value, names) if isinstance(value, Function) else None


def _of_function(function: Function, names: Names) -> Signature | None:
    scope, node = function.scope, function.scope.node
    if not isinstance(node, FunctionNode) or _decoration(scope, names) != "same":
        return None
    given = node.args
    ordered = [*given.posonlyargs, *given.args]
    parameters = [
        Parameter(arg.arg, at < len(ordered) - len(given.defaults), keyword=arg not in given.posonlyargs)
        for at, arg in enumerate(ordered)
    ][function.bound :]
    for arg, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        parameters.append(Parameter(arg.arg, default is None, positional=False))
    name = f"{scope.parent.name}.{scope.name}" if scope.parent and scope.parent.is_class else scope.name
    return Signature(name, scope, parameters, bool(given.vararg), bool(given.kwarg))


def _constructor(scope: Scope, names: Names) -> Signature | None:
    lineage, known = names.lineage(scope), names.known_bases(scope)
    kinds = {base: _decoration(base, names) for base in known}
    if any("__new__" in base.bindings or has_metaclass(base) for base in known):
        return None
    outside = {
        base.name.rpartition(".")[2] if base else "" for base in lineage if not isinstance(base, Scope)
    }
    by_base = bool(outside) and outside <= _BASES_WITH_FIELDS
    for base in lineage:
        if not isinstance(base, Scope) or kinds[base] is None:
            break
        if "__init__" in base.bindings:
            found = signature(names.attribute(Class(base), "__init__"), names)
            return found and replace(found, name=scope.name, parameters=_less_self(found.parameters))
        if kinds[base] == "fields" and not outside and None not in kinds.values():
            holders = [holder for holder in names.known_bases(base) if kinds[holder] == "fields"]
            return _of_fields(scope.name, holders, keywords_only=False)
    if by_base and set(kinds.values()) == {"same"}:
        return _of_fields(scope.name, known, keywords_only="BaseModel" in outside)
    undecorated = not any(getattr(base.node, "decorator_list", []) for base in known)
    return Signature(scope.name, scope, []) if undecorated and not outside else None


def _less_self(parameters: list[Parameter]) -> list[Parameter]:
    return parameters[1:] if parameters and parameters[0].positional else parameters


def _of_fields(name: str, holders: list[Scope], keywords_only: bool) -> Signature | None:
    """The constructor of a dataclass or its like. `holders` starts with the class itself."""
    fields: dict[str, Parameter] = {}
    for holder in reversed(holders):
        node = holder.node
        assert isinstance(node, ast.ClassDef)
        options = _constants([*node.keywords, *(k for d in node.decorator_list for k in _keywords(d))])
        if _OTHER_KEYWORDS.search(ast.unparse(node)) or options.get("init") is False:
            return None
        by_name = keywords_only or options.get("kw_only") is True
        for statement in holder.own_nodes():
            match statement:
                case ast.AnnAssign(ast.Name(field), annotation, value):
                    declared = ast.unparse(annotation)
                    by_name = by_name or "KW_ONLY" in declared
                    own = _constants(_keywords(value)) if last_name(value).lower() == "field" else {}
                    if re.search("KW_ONLY|ClassVar", declared) or (keywords_only and field.startswith("_")):
                        continue
                    if own.get("init") is False:
                        fields.pop(field, None)
                        continue
                    inherited = value is None and field in fields and not fields[field].required
                    required = not (_has_default(value) or "default" in declared or inherited)
                    fields[field] = Parameter(field, required, positional=not own.get("kw_only", by_name))
    return Signature(name, holders[0], list(fields.values()))


def _keywords(node: ast.AST | None) -> list[ast.keyword]:
    return node.keywords if isinstance(node, ast.Call) else []


def _constants(keywords: list[ast.keyword]) -> dict[str | None, object]:
    return {k.arg: k.value.value for k in keywords if isinstance(k.value, ast.Constant)}


def _has_default(value: ast.expr | None) -> bool:
    if isinstance(value, ast.Call) and last_name(value).lower() == "field":
        by_position = [a for a in value.args if not (isinstance(a, ast.Constant) and a.value is ...)]
        return bool(by_position) or any(k.arg in ("default", "default_factory", None) for k in value.keywords)
    return value is not None


Effect = Literal["same", "fields"] | None  # keeps the signature, makes a dataclass, or cannot be known


def _decoration(scope: Scope, names: Names) -> Effect:
    assert scope.parent
    effects: set[Effect] = set()
    for node in getattr(scope.node, "decorator_list", []):
        called = isinstance(node, ast.Call)
        decorator = names.evaluate(node.func if called else node, scope.parent)
        if isinstance(decorator, Function):
            effects.add(_effect_of_source(decorator, called))
        else:
            name = decorator.name.rpartition(".")[2] if isinstance(decorator, Outside) else last_name(node)
            effects.add("fields" if name == "dataclass" else "same" if name in _HARMLESS else None)
    return None if None in effects else "fields" if "fields" in effects else "same"


def _effect_of_source(decorator: Function, called: bool) -> Effect:
    scope = decorator.scope
    if decorated(scope.node, "dataclass_transform"):
        return "fields"
    if scope.words & {"dataclass", "setattr", "__init__", "__signature__"}:
        return None
    if called:  # a factory: judge the decorator that it returns
        inner = _returned_function(scope)
        return _effect_of_source(Function(inner), False) if inner else None
    subject = [parameter.arg for parameter in scope.parameters[decorator.bound :][:1]]
    if not subject or len(scope.bindings[subject[0]]) > 1:
        return None
    wrapper = _returned_function(scope)
    return "same" if _returned(scope) == set(subject) or (wrapper and _relays(wrapper, subject[0])) else None


def _returned(scope: Scope) -> set[str]:
    return {ast.unparse(n.value) if n.value else "" for n in scope.own_nodes() if isinstance(n, ast.Return)}


def _returned_function(scope: Scope) -> Scope | None:
    match [binding for name in _returned(scope) for binding in scope.bindings.get(name, [None])]:
        case [ast.FunctionDef() | ast.AsyncFunctionDef() as inner]:
            return scope.child(inner)
    return None


def _relays(wrapper: Scope, subject: str) -> bool:
    """Whether it is `def wrapper(*args, **kwargs)`, which only ever hands both to `subject`."""
    assert isinstance(wrapper.node, FunctionNode)
    rest, named = wrapper.node.args.vararg, wrapper.node.args.kwarg
    if wrapper.parameters or not rest or not named:
        return False
    relay = f"{subject}(*{rest.arg}, **{named.arg})"
    inside = list(ast.walk(wrapper.node))
    relays = sum(isinstance(node, ast.Call) and ast.unparse(node) == relay for node in inside)
    uses = sum(isinstance(node, ast.Name) and node.id in (rest.arg, named.arg) for node in inside)
    return relays > 0 and uses == 2 * relays
