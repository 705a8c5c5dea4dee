"""Whether code is prepared for a failure at some place, as code that supports several releases is."""

import ast
import re
from itertools import pairwise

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


def is_guarded(path: list[ast.AST], error: str, failures: Failures) -> bool:
    """`failures` are all of the file's: a fallback counts only if the attempt before it fails."""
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
