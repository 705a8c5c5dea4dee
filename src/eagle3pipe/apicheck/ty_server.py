"""Asks ty, Astral's type checker, about Python source that is never imported.

It runs as a language server, because `ty check` does not say where a callee or a base class is defined.
"""

import ast
import json
import re
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from eagle3pipe.system.processes import Child, Mark

TIMEOUT_S = 300
# Comments with which a file would silence ty, or give it settings of its own.
_DIRECTIVES = re.compile(r"#\s*(type|ty)\s*:\s*ignore|# /// script")
_DefinitionNode = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
# What ty must know of other packages to see the signatures of vLLM's classes and decorated methods.
_STUBS = {
    "msgspec": """
from typing import Any, dataclass_transform
def __getattr__(name: str) -> Any: ...
def field(*, default=..., default_factory=..., name=...) -> Any: ...
@dataclass_transform(field_specifiers=(field,))
class Struct: ...
""",
    "torch": """
from typing import Any
def __getattr__(name: str) -> Any: ...
class no_grad:
    def __call__[F](self, function: F) -> F: ...
inference_mode = no_grad
""",
}


class TyFailed(Exception):
    """ty is absent, or gave no answer. The message says which."""


@dataclass(frozen=True)
class Diagnostic:
    rule: str
    message: str
    start: tuple[int, int]  # line and column, counted as `ast` counts them
    end: tuple[int, int]


@dataclass(frozen=True)
class Definition:
    file: Path
    node: _DefinitionNode


@contextmanager
def start_ty(packages: dict[str, Path]) -> Iterator["TyServer"]:
    """A ty that finds these packages by these names, and little else. Raises TyFailed."""
    try:
        from ty import find_ty_bin

        program = find_ty_bin()
    except (ImportError, FileNotFoundError):
        raise TyFailed(f"{sys.executable} has no ty, the type checker that reads the source.") from None
    # In a folder and an environment of its own, ty meets nobody's settings or ignore files.
    with tempfile.TemporaryDirectory(prefix="eagle3pipe-ty-") as name:
        folder = Path(name).resolve()
        _make_project(folder, packages)
        command = [program, "server"]
        try:
            with (folder / "log").open("wb") as log:
                env = {"HOME": name}
                process = Child(command, Mark("ty"), env, log, "is told", cwd=folder, stdout=subprocess.PIPE)
        except OSError as error:
            raise TyFailed(f"{program} does not start: {error.strerror}.") from None
        deadline = threading.Timer(TIMEOUT_S, process.kill)
        deadline.start()
        try:
            yield TyServer(process, folder)
        finally:
            deadline.cancel()
            process.kill()
            process.communicate()


def _make_project(folder: Path, packages: dict[str, Path]) -> None:
    """Of all that is installed, ty sees only pydantic: reading torch too would take it several seconds."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    site = folder / f"env/lib/python{version}/site-packages"
    site.mkdir(parents=True)
    for spec in map(find_spec, ("pydantic", "pydantic_core")):
        if spec and spec.origin:
            (site / spec.name).symlink_to(Path(spec.origin).parent)
    for name, text in _STUBS.items():
        (site / f"{name}.pyi").write_text(text)
    (folder / "packages").mkdir()
    for name, path in packages.items():
        (folder / "packages" / (f"{name}.py" if path.is_file() else name)).symlink_to(path.absolute())
    settings = f'python = "env"\npython-version = "{version}"\nextra-paths = ["packages"]\n'
    (folder / "ty.toml").write_text(f"[environment]\n{settings}")


class TyServer:
    """Files are named by their paths under `root`, where the packages are linked."""

    def __init__(self, process: Child, folder: Path) -> None:
        assert process.stdin and process.stdout
        self.root = folder / "packages"
        self._folder = folder
        self._requests, self._replies = process.stdin, process.stdout
        self._trees: dict[Path, ast.Module] = {}
        self._opened: set[Path] = set()
        self._ask(
            "initialize",
            capabilities={"general": {"positionEncodings": ["utf-8"]}, "textDocument": {"diagnostic": {}}},
            workspaceFolders=[{"uri": folder.as_uri(), "name": "packages"}],
            initializationOptions={"configurationFile": str(folder / "ty.toml")},
        )
        self._send(method="initialized", params={})

    def module(self, file: Path) -> str:
        """The name that a file is imported by, or nothing if it is not of the given packages."""
        parts = file.with_suffix("").relative_to(self.root).parts if file.is_relative_to(self.root) else ()
        return ".".join(parts).removesuffix(".__init__")

    def parse(self, file: Path) -> ast.Module:
        """Raises SyntaxError for whatever keeps this Python from reading the file."""
        if file not in self._trees:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._trees[file] = ast.parse(_text(file))
            except (OSError, ValueError, RecursionError) as error:
                raise SyntaxError(str(error)) from error
        return self._trees[file]

    def diagnostics(self, file: Path) -> list[Diagnostic]:
        found = []
        for item in self._about(file, "diagnostic")["items"]:
            if item.get("code") == "panic":
                raise self._failure(item["message"])
            start, end = _position(item["range"]["start"]), _position(item["range"]["end"])
            found.append(Diagnostic(item.get("code", ""), item["message"].partition("\n")[0], start, end))
        return found

    def definition(self, file: Path, node: ast.AST) -> Definition | None:
        """The one function or class of the given packages that a name stands for, or is an instance of."""
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        # The type sees through aliases; the plain definition sees through decorators.
        for question in ("typeDefinition", "definition"):
            places = self._about(file, question, position=_last_character(node)) or []
            if len(places) > 1:
                return None
            for place in places:
                home = Path(unquote(urlparse(place["uri"]).path))
                line, _ = _position(place["range"]["start"])
                with suppress(SyntaxError):
                    for found in ast.walk(self.parse(home)) if self.module(home) else []:
                        if isinstance(found, _DefinitionNode) and found.lineno == line:
                            return Definition(home, found)
        return None

    def class_and_bases(self, subject: Definition, below: tuple[Definition, ...] = ()) -> list[Definition]:
        """A class, then its ancestors in the given packages."""
        found = [subject]
        for node in subject.node.bases if isinstance(subject.node, ast.ClassDef) else []:
            base = self.definition(subject.file, node.value if isinstance(node, ast.Subscript) else node)
            if base and base not in below:
                found += self.class_and_bases(base, (*below, subject))
        return found

    def parameters(self, file: Path, call: ast.Call) -> str:
        """What the callee takes, without types or the values of defaults: `a, /, b=..., *args`."""
        reply = self._about(file, "signatureHelp", position=_last_character(call))
        if not reply:
            return "..."
        signature = reply["signatures"][0]
        rest = signature["label"].partition("(")[2]
        parts = []
        for label in (parameter["label"] for parameter in signature.get("parameters", [])):
            markers, _, rest = rest.partition(label)
            parts += [*re.findall("[/*]", markers), _without_type(label)]
        if rest.startswith(", /"):
            parts.append("/")
        return ", ".join(parts)

    def _about(self, file: Path, question: str, **params: object) -> Any:
        document = {"uri": file.as_uri()}
        if file not in self._opened:
            self._opened.add(file)
            opened = document | {"languageId": "python", "version": 1, "text": _text(file)}
            self._send(method="textDocument/didOpen", params={"textDocument": opened})
        return self._ask(f"textDocument/{question}", textDocument=document, **params)

    def _send(self, **message: object) -> None:
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        with suppress(BrokenPipeError):  # the missing reply reports it
            self._requests.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
            self._requests.flush()

    def _ask(self, method: str, **params: object) -> Any:
        self._send(id=1, method=method, params=params)
        while header := re.match(rb"Content-Length: (\d+)", self._replies.readline()):
            self._replies.readline()
            reply = json.loads(self._replies.read(int(header[1])))
            if "error" in reply:
                raise self._failure(reply["error"]["message"])
            # ty would go on with its default settings, and find none of the packages.
            if reply.get("method") == "window/showMessage" and reply["params"]["type"] == 1:
                raise self._failure(reply["params"]["message"])
            if "method" not in reply:
                return reply.get("result")
        last = (self._folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
        raise self._failure(f"it crashed or took over {TIMEOUT_S} s, and its last words were {last!r}")

    def _failure(self, cause: str) -> TyFailed:
        return TyFailed(f"ty, which reads the source, failed: {' '.join(cause.split())[:400].rstrip('.')}.")


def _text(file: Path) -> str:
    return _DIRECTIVES.sub("#", decode_source(file.read_bytes()))


def _without_type(parameter: str) -> str:
    if parameter.startswith("*"):
        return "**kwargs" if parameter.startswith("**") else "*args"
    name = re.split("[:=]", parameter)[0]
    return f"{name}=..." if re.match(r"\w+=|.* = ", parameter) else name


def _position(place: dict[str, int]) -> tuple[int, int]:
    return place["line"] + 1, place["character"]


def _last_character(node: ast.expr) -> dict[str, int]:
    return {"line": (node.end_lineno or 1) - 1, "character": (node.end_col_offset or 1) - 1}
