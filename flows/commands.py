"""What each command of the command line does. Each returns its exit status."""

import json
import shlex
from argparse import Namespace
from pathlib import Path

from eagle3pipe.system.errors import Refusal, explaining
from eagle3pipe.system.units import counted, show_bytes
from flows.console import console, say, show_drafts, showing


def record(options: Namespace) -> int:
    from eagle3pipe.recorder.serve import record_traffic

    with showing():
        record_traffic(options.url, options.folder, options.host, options.port, options.max_size)
    return 0


def train(options: Namespace) -> int:
    from flows.config import sweep

    flags = ["--multirun"] if options.multirun else []
    variants = sweep(options.overrides) if options.multirun else [options.overrides]
    return _start(options, ["train", *flags, *options.overrides], variants, [])


def evaluate(options: Namespace) -> int:
    words = [options.first, *options.overrides]
    named = [word for word in words if not word.startswith("-") and ("=" not in word or Path(word).is_dir())]
    if not named:
        raise Refusal(
            "No draft is named.", "Write: eagle3pipe evaluate DRAFT… +model=NAME, with folders or hub ids."
        )
    return _start(options, ["evaluate", *words], [[word for word in words if word not in named]], named)


def _start(options: Namespace, arguments: list[str], variants: list[list[str]], named: list[str]) -> int:
    """All variants are checked before the first runs."""
    from flows.config import as_yaml, load_settings, newer_defaults

    every = [load_settings(overrides, options.config_dir) for overrides in variants]
    if options.cfg:
        print("---\n".join(as_yaml(each, options.package) for each in every), end="")
        return 0
    if options.package:
        raise Refusal("--package chooses what --cfg prints.", "Add --cfg job, or leave it out.")
    redo = next((settings.redo for settings in every if settings.redo), None)
    if redo and len(every) > 1:
        raise Refusal(
            f"With redo={redo}, repeating a sweep would redo its finished runs instead of resuming.",
            "Redo one run at a time, without --multirun.",
        )
    if newer := newer_defaults(variants[0], options.config_dir, every[0]):
        say(f"The run folder keeps the defaults that it began with. A new one would get: {' '.join(newer)}")
    from flows import invocation

    if options.detach:
        return invocation.detach(every[0], [*arguments, *_own_presets(options)])
    return invocation.run_all(list(zip(every, variants, strict=True)), named)


def _own_presets(options: Namespace) -> list[str]:
    return ["--config-dir", str(options.config_dir)] if options.config_dir else []


def drafts(options: Namespace) -> int:
    from eagle3pipe.report.ranking import Ranking
    from eagle3pipe.store.record import RunRecord

    ranking = Ranking(RunRecord.load(options.run_dir))
    if options.json:
        print(json.dumps(ranking.as_json()))
    else:
        show_drafts(ranking)
    return 0


def export(options: Namespace) -> int:
    from eagle3pipe.manage.export import export_to_folder

    for line in export_to_folder(options.run_dir, options.destination, options.draft, options.format):
        say(line)
    return 0


def status(options: Namespace) -> int:
    from eagle3pipe.manage.status import run_status

    found = run_status(options.run_dir)
    if options.json:
        print(json.dumps(found))
        return 0
    for name, state in found["stages"].items():
        say(f"{name:<11}{state}", {"done": "green", "failed": "red", "running": "bold"}.get(state))
    say(
        f"\n{found['samples']:,} samples and {found['tokens']:,} tokens extracted; "
        f"training step {found['step']:,}; model loads: {found['engine_loads']}"
    )
    answers = found["answers"]
    if answers and found["stages"]["extract"] != "done":
        say(f"{answers['done']:,} of {answers['total']:,} samples answered before extraction")
    return 0


def inspect(options: Namespace) -> int:
    from eagle3pipe.manage.inspect import answered_samples, chat_of
    from eagle3pipe.store.record import RunRecord

    record = RunRecord.load(options.run_dir)
    if options.json:
        keys = "id", "source", "row", "held_out", "input_ids", "loss_mask"
        for sample in answered_samples(record):
            print(json.dumps({key: getattr(sample, key) for key in keys}))
        return 0
    from eagle3pipe.data.chat.encoding import forgo_torch
    from eagle3pipe.manage.inspect import show_samples

    forgo_torch()
    show_samples(answered_samples(record), chat_of(record), console)
    return 0


def verify(options: Namespace) -> int:
    from eagle3pipe.manage.verify import verify_shards

    with showing():
        count, damaged = verify_shards(options.run_dir)
    for path, damage in damaged.items():
        say(f"{path}: {damage}", "red")
    if damaged:
        say(f"{len(damaged)} of {count} shards are damaged. Repeat the run's command to prefill them again.")
    else:
        say(f"All {count} shards are whole.")
    return int(bool(damaged))


def clean(options: Namespace) -> int:
    from eagle3pipe.manage.clean import Cleaning
    from eagle3pipe.manage.deleted_logs import Deleted, find_deleted
    from eagle3pipe.manage.erase import bytes_of_states
    from eagle3pipe.store.record import RunRecord, hold
    from eagle3pipe.system.files import size_of

    def show(title: str, results: list[Path]) -> int:
        if results:
            say(title, "bold")
        sizes = [size_of(result) for result in results]
        for result, size in zip(results, sizes, strict=True):
            what, notes = cleaning.describe(result)
            say(f"{show_bytes(size):>10}  {what}\n{'':12}{notes}")
        return sum(sizes)

    RunRecord.load(options.run_dir)
    with hold(options.run_dir) as record, explaining(options.run_dir):
        cleaning = Cleaning(record)
        if options.names:
            chosen, deleted = cleaning.named(options.names), Deleted()
        else:
            with showing():
                chosen, deleted = cleaning.superseded, find_deleted(cleaning.folder, options.assume_deleted)
            folder = shlex.quote(str(options.run_dir))
            show(f"Kept. These go only when named, as in: eagle3pipe clean {folder} NAME", cleaning.kept)
        total = show("Named:" if options.names else "Superseded:", chosen)
        if deleted.sets:
            stores = [store for store in cleaning.folder.results("shards") if store not in chosen]
            size = bytes_of_states(stores, deleted.sample_ids)
            total += size
            say("Of deleted logs:", "bold")
            count = counted(len(deleted.sample_ids), "sample")
            samples = f"{count} with answers and states, and " if deleted.sample_ids else ""
            say(f"{show_bytes(size):>10}  {samples}all quotes of rejected rows")
        for note in deleted.notes:
            say(note, "yellow")
        if not (chosen or deleted.sets):
            say("Nothing is superseded.")
            return 0
        if not (options.yes or _confirmed(f"Remove these {show_bytes(total)}? [y/N] ")):
            say("Nothing was removed. Add --yes to remove them without being asked.")
            return 0
        with showing():
            cleaning.remove(chosen, deleted)
    say(f"Removed {show_bytes(total)}.")
    return 0


def _confirmed(question: str) -> bool:
    try:
        return input(question).strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def import_states(options: Namespace) -> int:
    from eagle3pipe.manage.import_states import import_hidden_states
    from flows.config import load_settings, public_argument
    from flows.invocation import open_run

    implied = [f"run.dir={options.run_dir}", f"data.path={options.dataset}", "data.responses=keep"]
    if not any(override.lstrip("+").startswith("data.max_samples=") for override in options.overrides):
        implied.append("data.max_samples=null")  # a preset's limit is meant for its own data
    settings = load_settings([*options.overrides, *implied], options.config_dir)
    with open_run(settings) as (run, notifier):
        taken, left = import_hidden_states(run, options.states)
        notifier.result = f"Imported {taken:,} samples."
    say(f"Imported {taken:,} samples; {left:,} others and the evaluation prompts are left for the engine.")
    arguments = [*map(public_argument, options.overrides), *implied, *_own_presets(options)]
    say(f"To train: eagle3pipe train {shlex.join(arguments)}")
    return 0


def engine_list(options: Namespace) -> int:
    from eagle3pipe.engine.registry import list_engines

    engines = list_engines()
    if options.json:
        print(json.dumps([{"pid": each.pid, "model": each.model, "url": each.url} for each in engines]))
        return 0
    for each in engines:
        say(f"pid {each.pid}  {each.model}  {each.url}  log: {each.log}")
    if not engines:
        say("No engine is up.")
    return 0


def engine_stop(options: Namespace) -> int:
    from eagle3pipe.engine.registry import registered

    engines = registered()
    for each in engines:
        each.stop()
    left = {each.id for each in registered()}
    for each in engines:
        if each.id in left:
            say(
                f"Workers of pid {each.pid} outlive SIGKILL and may still hold GPU memory; see nvidia-smi.",
                "red",
            )
        else:
            say(f"Stopped the engine for {each.model} (pid {each.pid}).")
    if not engines:
        say("No engine is up.")
    return int(any(each.id in left for each in engines))


def engine_command(options: Namespace) -> int:
    from eagle3pipe.engine.launch import replica_command
    from eagle3pipe.pipeline.named_drafts import with_drafts
    from eagle3pipe.target.resolve import resolve_target
    from flows.config import load_settings

    settings = with_drafts(load_settings(options.overrides, options.config_dir))
    say(replica_command(settings, resolve_target(settings.model, settings.run_dir)))
    return 0


def check_api(options: Namespace) -> int:
    from eagle3pipe.apicheck import mismatches as api

    mismatches = api.check_api(options.client, options.library)
    for mismatch in mismatches:
        say(str(mismatch))
    say(f"{counted(len(mismatches), 'mismatch', 'mismatches') if mismatches else 'No mismatches'} found.")
    return 2 if mismatches else 0


def ui(options: Namespace) -> int:
    from flows.server import find_or_start, stop_local

    if options.stop:
        say("Stopped the local Prefect server." if stop_local() else "The local Prefect server is not up.")
        return 0
    with showing():
        server = find_or_start()
    if not server.answers():
        say("Starting the local Prefect server.")
    server.wait()
    print(f"The Prefect UI is at {server.address('/runs')}")  # whole, where `say` would cut its path
    if server.password:
        print(f"Its password is {server.password}")
    return 0


def deploy(options: Namespace) -> int:
    from flows.config import load_settings, public_argument
    from flows.server import find_or_start

    overrides = options.overrides or ["+model=smollm2_135m"]
    load_settings(overrides, options.config_dir)
    if private := [public_argument(each) for each in overrides if public_argument(each) != each]:
        raise Refusal(
            f"Prefect would store what may be a secret: {' '.join(private)}.",
            "Export the value as a variable, and write '${oc.env:VARIABLE}' in its place.",
        )
    with showing():
        server = find_or_start()
    server.wait()
    server.connect()
    from flows.deployment import serve

    say(f"Start runs at {server.address('/deployments')}{server.login_hint}")
    say("They run here, for as long as this command does.")
    serve(overrides, options.config_dir)
    return 0
