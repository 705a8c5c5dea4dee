"""Puts the arguments of `vllm serve` through vLLM's own parser and configuration. Loads no weights.

Usage: arguments.py parse|configure MODEL ARGUMENTS...
"""

import sys


def main() -> None:
    from vllm import platforms

    if platforms.current_platform.is_unspecified():  # without a device, vLLM cannot even list its defaults
        from vllm.platforms.cpu import CpuPlatform

        platforms.current_platform = CpuPlatform()

    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> None:
        raise ValueError(message)

    parser = serve.make_arg_parser(FlexibleArgumentParser())
    parser.error = refuse  # rather than pages of usage
    arguments = parser.parse_args(sys.argv[2:])
    arguments.model = arguments.model_tag
    serve.validate_parsed_serve_args(arguments)
    if sys.argv[1] == "configure":
        AsyncEngineArgs.from_cli_args(arguments).create_engine_config()


if __name__ == "__main__":
    main()
