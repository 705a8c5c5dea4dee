"""The `eagle3pipe` command. Only what a command needs is imported, so that small ones answer at once."""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from eagle3pipe.system.errors import Explained, Refusal
from flows.usage import overview, settings_help


class _Version(argparse.Action):
    """argparse's own action needs the version at once, and reading it would slow every command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"eagle3pipe {version('eagle3pipe')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="eagle3pipe",
        description="Train an EAGLE-3 draft model for speculative decoding.",
        epilog=overview(),
        formatter_class=raw,
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(
        name: str, help: str, group: "argparse._SubParsersAction" = commands, run: str = ""
    ) -> argparse.ArgumentParser:
        sub = group.add_parser(name, help=help, description=help, formatter_class=raw, allow_abbrev=False)
        sub.set_defaults(run=run or name.replace("-", "_"))
        return sub

    def takes_settings(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
        sub.add_argument("overrides", nargs="*", metavar="NAME=VALUE", help="+model=PRESET, and settings")
        sub.add_argument(
            "--config-dir",
            "-cd",
            type=Path,
            metavar="DIR",
            help="your own presets, such as DIR/model/NAME.yaml",
        )
        return sub

    def takes_run(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
        sub.add_argument("run_dir", type=Path, metavar="RUN_DIR", help="such as runs/smollm2_135m")
        return sub

    record = command("record", "stand between your clients and your server, and record its traffic")
    record.add_argument("url", metavar="URL", help="your vLLM or SGLang, such as http://127.0.0.1:8000")
    record.add_argument(
        "folder", type=Path, metavar="DIR", help="where to record; give it to data.path later"
    )
    record.add_argument(
        "--port", type=int, default=8001, metavar="N", help="for clients; default: %(default)s"
    )
    record.add_argument("--host", default="127.0.0.1", metavar="H", help="to listen on; default: %(default)s")
    record.add_argument(
        "--max-size",
        default="20GB",
        metavar="SIZE",
        help="beyond it the oldest files go; default: %(default)s",
    )
    train = takes_settings(command("train", "run or resume the pipeline"))
    train.add_argument("-m", "--multirun", action="store_true", help="one run for each of NAME=A,B,C")
    evaluate = command("evaluate", "measure drafts on evaluate.path or held-out prompts, without training")
    evaluate.add_argument("first", metavar="DRAFT", help="one or more folders or hub ids")
    for name, sub in (("train", train), ("evaluate", takes_settings(evaluate))):
        sub.epilog = settings_help(name)
        sub.add_argument(
            "--detach", action="store_true", help="run in the background, surviving the terminal"
        )
        sub.add_argument("--cfg", "-c", choices=["job"], help="print the settings as YAML, and run nothing")
        sub.add_argument(
            "--package", "-p", metavar="SECTION", help="with --cfg, only this part, such as train"
        )
        sub.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's; we always do
    for sub in (parser, train, evaluate):
        sub.add_argument("--version", action=_Version, nargs=0, help="print the version")
    drafts = takes_run(command("drafts", "list the drafts of a run, and say which to serve"))
    export = takes_run(command("export", "copy a draft to a folder of its own, with a model card"))
    export.add_argument("destination", type=Path, metavar="DEST", help="a new or empty folder")
    export.add_argument("--draft", metavar="NAME", help="a name in `drafts`, or its start; default: the best")
    export.add_argument(
        "--format", choices=["vllm", "sglang"], default="vllm", help="the server that is to read it"
    )
    status = takes_run(command("status", "show how far a run is"))
    inspect = takes_run(command("inspect", "show the samples, with the supervised text highlighted"))
    takes_run(command("verify", "check every shard"))
    clean = takes_run(
        command("clean", "remove what is superseded or comes from deleted logs, once confirmed")
    )
    clean.add_argument("names", nargs="*", metavar="NAME", help="remove these instead, such as drafts/ID")
    clean.add_argument("--assume-deleted", action="store_true", help="also of logs that it cannot check")
    clean.add_argument("--yes", action="store_true", help="remove them without asking")
    take_in = takes_run(
        command("import", "take in hidden states that speculators extracted", run="import_states")
    )
    take_in.add_argument("states", type=Path, metavar="STATES_DIR", help="the hs_N.safetensors files")
    take_in.add_argument("dataset", type=Path, metavar="DATASET_DIR", help="the prepared dataset they are of")
    takes_settings(take_in)
    engine = commands.add_parser("engine", help="list or stop resident engines, or print a replica's command")
    actions = engine.add_subparsers(title="commands", metavar="COMMAND", required=True)
    engines = command("list", "list the resident engines", actions, "engine_list")
    command("stop", "stop the resident engines", actions, "engine_stop")
    takes_settings(
        command("command", "print the line that starts a replica for engine.urls", actions, "engine_command")
    )
    check = command("check-api", "check one package's calls against another's source")
    check.add_argument("client", type=Path, metavar="CLIENT_DIR")
    check.add_argument("library", type=Path, metavar="LIBRARY_DIR")
    ui = command("ui", "start the Prefect UI with past runs, and print its address and password")
    ui.add_argument("--stop", action="store_true", help="stop the local Prefect server instead")
    takes_settings(command("deploy", "let runs be started from the Prefect UI, with these defaults"))
    for sub in (status, inspect, engines, drafts):
        sub.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(arguments: list[str] | None = None) -> NoReturn:
    parser = build_parser()
    options, more = parser.parse_known_args(arguments)
    if more and hasattr(options, "overrides"):  # argparse takes no positionals after a flag
        options.overrides += more
    elif more and hasattr(options, "names") and not any(each.startswith("-") for each in more):
        options.names += more
    elif more:
        parser.error(f"unrecognized arguments: {' '.join(more)}")
    if not hasattr(options, "run"):
        parser.print_help()
        sys.exit(2)
    from flows import commands
    from flows.console import errors, say

    try:
        status = getattr(commands, options.run)(options)
        sys.stdout.flush()
    except Explained as error:
        say(str(error), "bold red", errors)
        status = 2 if isinstance(error, Refusal) else 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # such as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except OSError as error:
        say(str(error), "bold red", errors)
        status = 1
    sys.exit(status)


if __name__ == "__main__":
    main()
