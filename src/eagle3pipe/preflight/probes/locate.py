"""Prints where the named modules, vLLM's plugins and Python's headers are, and what is installed.

It imports none of them.
"""

import importlib.metadata
import importlib.util
import json
import sys
import sysconfig


def find(name: str) -> str | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return next(iter(spec.submodule_search_locations or []), spec.origin) if spec else None


def main() -> None:
    plugins = {}
    installed = []
    for distribution in importlib.metadata.distributions():
        installed.append(f"{distribution.name} {distribution.version}")
        for entry in distribution.entry_points:
            if entry.group.startswith("vllm."):
                plugins[entry.name] = entry.module
    names = {name.partition(".")[0] for name in [*sys.argv[1:], *plugins.values()]}
    modules = {name: find(name) for name in names}
    headers = sysconfig.get_path("include", "posix_prefix")  # as Triton does; Debian's would be /usr/local
    print(
        json.dumps(
            {"modules": modules, "plugins": plugins, "installed": sorted(installed), "headers": headers}
        )
    )


if __name__ == "__main__":
    main()
