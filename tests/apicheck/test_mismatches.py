"""The static checker, held against the interpreter: every client is also run."""

import importlib
import inspect
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.apicheck import ty_server
from eagle3pipe.apicheck.mismatches import check_api, find_mismatches
from eagle3pipe.system.errors import Refusal
from tests.preflight.bench import write

LIBRARY = {
    "__init__.py": """
        from .core import Engine, start as launch
        from .configs import *
    """,
    "core.py": """
        import functools

        def start(model, /, size=1, *, block_size): ...
        def loose(first, **options): ...

        def timed(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                return function(*args, **kwargs)
            return wrapper

        def with_device(function):
            def wrapper(*args, **kwargs):
                kwargs.pop("legacy", None)
                return function("cpu", *args, **kwargs)
            return wrapper

        @timed
        def measured(steps): ...

        @with_device
        def placed(device, steps): ...

        class Queue:
            def put(self, item): ...

        class Base:
            def __init__(self, config, role):
                self.queue = Queue()
            def step(self, batch): ...
            @classmethod
            def create(cls, name): ...
            @staticmethod
            def pure(value): ...

        class Engine(Base): ...

        def current() -> Base:
            return Special(1, 2)

        class Special(Base):
            def only_here(self): ...

        class Dynamic:
            def __getattr__(self, name):
                return print
    """,
    "configs.py": """
        from dataclasses import KW_ONLY, InitVar, dataclass, field
        from enum import Enum
        from typing import ClassVar, NamedTuple

        @dataclass
        class Common:
            length: int
            LIMIT: ClassVar[int] = 1

        @dataclass
        class Config(Common):
            encoder: InitVar[bool]
            names: list = field(default_factory=list)
            derived: int = field(init=False, default=0)
            _: KW_ONLY
            seed: int = 0

        class Pair(NamedTuple):
            left: int
            right: int = 0

        class Role(Enum):
            WORKER = 1
    """,
    "planning/__init__.py": "",
    "planning/cache.py": "def plan_cache(): ...",
    "compiled.py": "from xxhash import *",
    "generated.py": "globals()['made'] = 1",
    "odd.py": """
        import dataclasses

        def record(cls):
            return dataclasses.dataclass(cls)

        @record
        class Record:
            size: int

        class Bag:
            def __init__(self, **items):
                self.__dict__.update(items)
    """,
    "lazy.py": "def __getattr__(name):\n    return print",
}
START = "import toolkit\nfrom toolkit import core\n"

BROKEN = {
    "import toolkit.gone": "toolkit has no `gone`",
    "from toolkit.planning.gone import x": "toolkit.planning has no `gone`",
    "from toolkit import Gone": "toolkit has no `Gone`",
    "from toolkit.core import plan_cache": "`plan_cache` is now in toolkit.planning.cache",
    "core.stop()": "toolkit.core has no `stop`",
    "toolkit.Role.SCHEDULER": "Role has no `SCHEDULER`",
    "toolkit.launch('m', specs=1, block_size=1)": "takes no keyword `specs`",
    "toolkit.launch('m')": "requires `block_size`",
    "toolkit.launch('m', 1, 2, block_size=1)": "at most 2 positional",
    "toolkit.launch('m', 1, size=2, block_size=1)": "both by position and by name",
    "from toolkit import launch as go\nalias = go\nalias('m')": "requires `block_size`",
    "core.loose(other=1)": "requires `first`",
    "core.measured(1, warm=True)": "takes no keyword `warm`",
    "toolkit.Engine(1)": "Engine requires `role`",
    "toolkit.Engine.create()": "requires `name`",
    "toolkit.Engine(1, 2).pure(1, 2)": "at most 1 positional",
    "engine = toolkit.Engine(1, 2)\nengine.run()": "Engine has no `run`",
    "engine = toolkit.Engine(1, 2)\nengine.queue.put(1, block=True)": "takes no keyword `block`",
    "def use(engine: toolkit.Engine):\n    engine.step()\nuse(core.current())": "requires `batch`",
    "class Ours(toolkit.Engine): ...\nOurs(1, 2).step(1, 2)": "at most 1 positional",
    "class Ours(core.Base):\n    def __init__(self):\n        super().__init__(1)\nOurs()": "requires `role`",
    "toolkit.Config(1)": "requires `encoder`",
    "toolkit.Config(encoder=True)": "requires `length`",
    "toolkit.Config(1, True, derived=2)": "takes no keyword `derived`",
    "toolkit.Config(1, True, LIMIT=2)": "takes no keyword `LIMIT`",
    "toolkit.Config(1, True, [], 7)": "at most 3 positional",
    "class Ours(core.Base):\n    def go(self):\n        self.gone()\nOurs(1, 2).go()": "Base has no `gone`",
    "class Ours(core.Base):\n    def go(self):\n        super().gone()\nOurs(1, 2).go()": "has no `gone`",
    "'é'; toolkit.Engine(1)  # type: ignore": "Engine requires `role`",
    "toolkit.Engine(1)  # ty: ignore[missing-argument]": "Engine requires `role`",
    "toolkit.Pair(right=1)": "requires `left`",
    "try:\n    from toolkit import Old\nexcept ImportError:\n    from toolkit import Older": "no `Older`",
    "try:\n    toolkit.launch('m')\nexcept KeyError:\n    pass": "requires `block_size`",
}
SOUND = [
    "toolkit.launch('m', size=2, block_size=1)",
    "options = {'block_size': 1}\ntoolkit.launch('m', **options)",
    "toolkit.Engine(*[1, 2]).step(batch=1)",
    "core.loose(1, anything=2)",
    "core.placed(1, legacy=True)",
    "toolkit.Config(1, True, seed=3), toolkit.Pair(1), toolkit.Role.WORKER",
    "core.current().only_here()",
    "core.Dynamic().whatever(1)",
    "from toolkit.lazy import anything\nanything(1)",
    "from toolkit.planning import cache\ncache.plan_cache()",
    "try:\n    from toolkit import Old\nexcept ImportError:\n    from toolkit import Engine as Old",
    "try:\n    toolkit.launch('m')\nexcept TypeError:\n    toolkit.launch('m', block_size=1)",
    "if hasattr(core, 'stop'):\n    core.stop()",
    "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from toolkit import Gone",
    "def shadow(core):\n    core.upper()\nshadow('text')",
    "core.patched = print\ncore.patched()",
    "class Ours(toolkit.Engine):\n    def step(self): ...\nOurs(1, 2).step()",
    "from toolkit.compiled import xxh64",
    "from toolkit.generated import made",
    "from toolkit import odd\nodd.Record(size=1), odd.Bag(a=1).a",
    "import contextlib\nwith contextlib.suppress(AttributeError):\n    core.stop()",
    "try:\n    from xxhash import xxh64 as f\nexcept ImportError:\n    from toolkit import launch as f\nf()",
    "toolkit.Config('not a number', encoder=None)",
    "def unused():\n    import absent, json, pydantic\n    json.dumps(), json.gone, pydantic.Gone, unused(1)",
    "start = core.start\nstart = print\nstart()",
]


@pytest.fixture
def library(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield write(tmp_path / "site/toolkit", LIBRARY)
    for name in [name for name in sys.modules if name.partition(".")[0] == "toolkit"]:
        del sys.modules[name]


def client_of(library, source):
    return write(library.parents[1] / "client", {"__init__.py": "", "use.py": START + source})


def run(client):
    importlib.invalidate_caches()
    runpy.run_path(str(client / "use.py"))


UNSEEN = pytest.mark.xfail(strict=True, reason="ty does not see through a decorator that has no annotations")


@pytest.mark.parametrize("source", [pytest.param(s, marks=[UNSEEN] * ("measured" in s)) for s in BROKEN])
def test_what_python_would_raise_for_is_reported(library, source):
    client = client_of(library, source)
    (found,) = check_api(client, library)
    assert BROKEN[source] in found.problem
    with pytest.raises((ImportError, AttributeError, TypeError)) as raised:
        run(client)
    assert found.error in [kind.__name__ for kind in raised.type.__mro__]
    assert found.line == [entry.lineno + 1 for entry in raised.traceback if entry.path == found.file][-1]


@pytest.mark.parametrize("source", SOUND)
def test_what_runs_is_not_reported(library, source):
    client = client_of(library, source)
    assert check_api(client, library) == []
    run(client)


@st.composite
def definitions(draw):
    names = iter("abcdef")
    only, either, keywords = ([next(names) for _ in range(draw(st.integers(0, 2)))] for _ in range(3))
    optional = (only + either)[draw(st.integers(0, 4)) :] + [name for name in keywords if draw(st.booleans())]
    star = ["*rest"] if draw(st.booleans()) else ["*"] * bool(keywords)
    parts = [*only, *["/"] * bool(only), *either, *star, *keywords, *["**more"] * draw(st.booleans())]
    return f"def f({', '.join(part + '=0' * (part in optional) for part in parts)}): ..."


calls = st.builds(
    lambda count, named: f"f({', '.join(['0'] * count + [f'{name}=0' for name in named])})",
    st.integers(0, 4),
    st.lists(st.sampled_from("abcdez"), unique=True, max_size=3),
)


@given(definitions(), st.lists(calls, min_size=12, max_size=12))
def test_calls_bind_exactly_as_python_binds_them(tmp_path_factory, definition, lines):
    folder = tmp_path_factory.mktemp("binding")
    write(folder, {"kit/__init__.py": definition, "use.py": "\n".join(["from kit import f", *lines])})
    scope, raising = {}, set()
    exec(definition, scope)
    for number, line in enumerate(lines, 2):
        try:
            exec(line, scope)
        except TypeError:
            raising.add(number)
    found = check_api(folder / "use.py", folder / "kit")
    assert {mismatch.line for mismatch in found} == raising
    shown = f"f{inspect.signature(scope['f'])}".replace("=0", "=...")
    shown = shown.replace("*rest", "*args").replace("**more", "**kwargs")
    assert all(mismatch.current.startswith(shown) for mismatch in found)


def test_neither_side_is_imported_and_odd_source_is_survived(library, tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    circular = """
        from .circle import Loop as Again
        class Loop(Again): ...
        first = second
        second = first
    """
    write(library, {"circle.py": trap + textwrap.dedent(circular), "future.py": "def ?"})
    source = "from toolkit import circle, future\ncircle.Loop(1), circle.first(), future.x()\ncore.stop()"
    client = write(client_of(library, trap + source), {"old.py": "print 'toolkit'"})
    assert [found.problem for found in check_api(client, library)] == ["toolkit.core has no `stop`"]
    assert not (tmp_path / "ran").exists()


def test_a_class_is_followed_through_a_star_import(tmp_path):
    write(tmp_path, {"use.py": "import httpx\nhttpx.Client(proxies={})"})
    (found,) = check_api(tmp_path / "use.py", Path(httpx.__file__).parent)
    assert found.problem == "Client takes no keyword `proxies`"
    assert "proxy=..." in found.current and "[httpx._client, line" in found.current


def test_fields_and_methods_of_the_kinds_that_vllm_has_are_bound(tmp_path):
    library = """
        import msgspec, pydantic.dataclasses, torch
        class Sampling(msgspec.Struct, omit_defaults=True):
            stop: list[str] = msgspec.field(default_factory=list)
        @pydantic.dataclasses.dataclass
        class Config:
            length: int
            names: dict[str, int] = pydantic.Field(default_factory=dict)
        class Model(torch.nn.Module):
            @torch.inference_mode()
            def run(self, batch: "dict[str, int]" = {}, /): ...
    """
    client = """
        from kit import Config, Model, Sampling
        Sampling(best_of=len([]))
        Config(
            names=dict(),
        )
        Model().run(1, abs(2))
        Config(1), Sampling(), Model().eval()
    """
    write(tmp_path, {"kit/__init__.py": library, "use.py": client})
    assert [(found.problem, found.current) for found in check_api(tmp_path / "use.py", tmp_path / "kit")] == [
        ("Sampling takes no keyword `best_of`", "Sampling(stop=...)  [kit, line 3]"),
        ("Config requires `length`, which is not given", "Config(length, names=...)  [kit, line 6]"),
        (
            "Model.run takes at most 1 positional arguments, and is given 2",
            "Model.run(batch=..., /)  [kit, line 11]",
        ),
    ]


def test_settings_and_ignore_files_change_nothing(library, tmp_path, monkeypatch):
    script = "# /// script\n# [tool.ty.rules]\n# all = 'ignore'\n# ///\n"
    client = write(client_of(library, ""), {"use.py": f"# type: ignore\n{script}{START}toolkit.Engine(1)"})
    silence = {
        "ty.toml": "rules.all = 'ignore'",
        "pyproject.toml": "[broken",
        ".gitignore": "*",
        ".ignore": "*",
    }
    for folder in (tmp_path, tmp_path / "ty", client, library):
        write(folder, silence)
    monkeypatch.setenv("TY_CONFIG_FILE", str(tmp_path / "ty.toml"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(client)
    assert [found.line for found in check_api(Path(), Path("../site/toolkit"))] == [8]


@pytest.mark.parametrize("name", ["httpx", "psutil", "torch"])
@pytest.mark.parametrize("marker", [{"__init__.py": ""}, {}])
def test_the_given_library_wins_over_an_installed_one(tmp_path, name, marker):
    write(tmp_path / name, marker | {"ours.py": "def go(): ..."})
    write(tmp_path, {"use.py": f"from {name}.ours import go\ngo(1)\nimport {name}._common"})
    assert [found.line for found in check_api(tmp_path / "use.py", tmp_path / name)] == [2, 3]


def test_a_compiled_module_is_taken_on_trust(library):
    (library / "_C.abi3.so").touch()
    assert check_api(client_of(library, "import toolkit._C\nfrom toolkit import _C\n_C.op()"), library) == []


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (None, "has no ty"),
        ("echo out of memory >&2; exit 101", "out of memory"),
        ("exec sleep 60", "over 1 s"),
    ],
)
def test_a_ty_that_is_absent_or_fails_is_named(library, tmp_path, monkeypatch, script, words):
    if script:
        (write(tmp_path, {"ty": f"#!/bin/sh\n{script}"}) / "ty").chmod(0o755)
        monkeypatch.setattr("ty.find_ty_bin", lambda: str(tmp_path / "ty"))
        monkeypatch.setattr(ty_server, "TIMEOUT_S", 1)
    else:
        monkeypatch.setitem(sys.modules, "ty", None)
    client = client_of(library, "")
    with pytest.raises(ty_server.TyFailed, match=words):
        find_mismatches(client, library)
    with pytest.raises(Refusal, match=f"{words}.*pip install ty=="):
        check_api(client, library)


def test_folders_that_cannot_be_compared_are_refused(library, tmp_path):
    client = client_of(library, "")
    (tmp_path / "empty").mkdir()
    for first, second, words in (
        (tmp_path / "absent", library, "does not exist"),
        (client, tmp_path / "empty", "holds no Python source"),
        (library, client, "Give the client first"),
    ):
        with pytest.raises(Refusal, match=words):
            check_api(first, second)


@pytest.mark.parametrize(("call", "status"), [("Engine(1, 2)", 0), ("Engine(1)", 2)])
def test_the_command_names_file_line_and_signature(library, call, status):
    client = client_of(library, f"toolkit.{call}")
    command = [
        sys.executable,
        "-c",
        "from flows.cli import main; main()",
        "check-api",
        client,
        library.parent,
    ]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == status, ended.stderr
    expected = f"{client}/use.py:3: Engine requires `role`, which is not given\n    now: Engine(config, role)"
    assert (expected if status else "No mismatches") in ended.stdout
