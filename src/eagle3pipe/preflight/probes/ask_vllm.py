"""Asks vLLM whether it takes the arguments of `vllm serve`, or supports EAGLE-3 for a model.

Usage: ask_vllm.py parse|configure MODEL ARGUMENTS...
       ask_vllm.py eagle3 ARCHITECTURE
"""

import json
import sys


def main() -> None:
    from vllm import platforms

    if platforms.current_platform.is_unspecified():  # without a device, vLLM cannot even list its defaults
        from vllm.platforms.cpu import CpuPlatform

        platforms.current_platform = CpuPlatform()
    if sys.argv[1] == "eagle3":
        look_up(sys.argv[2])
    else:
        parse(sys.argv[2:], configure=sys.argv[1] == "configure")


def look_up(architecture: str) -> None:
    from vllm.model_executor.models.registry import ModelRegistry

    entry = ModelRegistry.models.get(architecture)
    supports = entry is not None and getattr(entry.load_model_cls(), "supports_eagle3", False)
    print(json.dumps({"listed": entry is not None, "supports_eagle3": bool(supports)}))


def parse(words: list[str], configure: bool) -> None:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> None:
        raise ValueError(message)

    parser = serve.make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse  # rather than pages of usage
    arguments = parser.parse_args(words)
    arguments.model = arguments.model_tag
    serve.validate_parsed_serve_args(arguments)
    if configure:
        AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


if __name__ == "__main__":
    main()
