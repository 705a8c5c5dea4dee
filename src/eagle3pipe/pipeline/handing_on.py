"""`eagle3pipe export`: a draft as a folder of its own, with a card that can be published."""

import filecmp
import shutil
from pathlib import Path

from eagle3pipe.drafts.card import model_card, public_name, shape_facts
from eagle3pipe.drafts.given import digest_of
from eagle3pipe.drafts.kinds import kind_reading
from eagle3pipe.drafts.stored import CONFIG_FILE, WEIGHTS_FILE, read_layer_ids
from eagle3pipe.engine.vllm import serve_command
from eagle3pipe.errors import Refusal
from eagle3pipe.files import PARTIAL, atomic, read_json
from eagle3pipe.hub import download
from eagle3pipe.pipeline.ranking import Contender, Ranking, lead_of
from eagle3pipe.pipeline.report.verdict import describe_measurement, served_doubts
from eagle3pipe.settings import Settings
from eagle3pipe.store.record import KEEPS_DEFAULTS, RunRecord
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import stored_target
from eagle3pipe.target.weights import read_header

_CARD = "README.md"
_OLDEST_RUN = "0.32.0"


def hand_on(run_dir: Path, destination: Path, name: str | None) -> list[str]:
    """Returns what to tell the user."""
    record = RunRecord.load(run_dir)
    ranking, destination = Ranking(record), destination.expanduser().absolute()
    chosen = ranking.named(name) if name else _best(ranking, run_dir)
    folder = run_dir / "target" / chosen.origin.target if chosen.origin.target else record.artifact("target")
    if folder is None or not folder.exists():
        raise Refusal(
            f"{run_dir} no longer has its target's files.", "Repeat the run's command with until=prepare."
        )
    stored = {
        key: value for key, value in read_json(run_dir / "settings.json").items() if key != KEEPS_DEFAULTS
    }
    settings, target = Settings(**stored), stored_target(folder)
    _write(destination, _files(chosen), _card(chosen, ranking, settings, target))
    said = [f"Exported {ranking.title(chosen)} to {destination}.", *served_doubts(chosen)]
    if not name and (unranked := len(ranking.contenders) - len(ranking.ranked)) and ranking.ranked:
        said.append(f"{unranked} more are not ranked; `eagle3pipe drafts` says why.")
    if target.local and target.path in (destination / CONFIG_FILE).read_text():
        said.append(f"Its {CONFIG_FILE} names the target by its local path, from which speculators loads it.")
    speculation = kind_reading(chosen.origin.config).speculation(destination, target)
    return [*said, f"Serve it: {serve_command(settings, target, speculation)}"]


def _best(ranking: Ranking, run_dir: Path) -> Contender:
    if ranking.ranked or len(ranking.contenders) == 1:
        return ranking.contenders[0]
    if not ranking.contenders:
        raise Refusal(f"{run_dir} has no draft yet.", "Let a `train` or `evaluate` there run to its end.")
    names = ", ".join(each.name for each in ranking.contenders)
    raise Refusal(f"None of the drafts of {run_dir} has been measured.", f"Choose with --draft: {names}.")


def _files(chosen: Contender) -> list[Path]:
    """The config last, so that a copy that was cut short does not load."""
    origin = chosen.origin
    names = [*(origin.files or [WEIGHTS_FILE]), CONFIG_FILE]
    if origin.source and origin.commit:
        return [download(origin.source, name, origin.commit) for name in names]
    paths = [chosen.folder / name for name in names]
    if origin.source and not (
        all(map(Path.exists, paths)) and digest_of(origin.config, paths[:-1]) == chosen.name
    ):
        raise Refusal(
            f"{chosen.folder} is gone, or no longer holds the draft that was measured.",
            "Put it back, or choose another with --draft.",
        )
    for path in paths[:-1]:
        read_header(path)
    return paths


def _write(destination: Path, files: list[Path], card: str) -> None:
    """It overwrites nothing, but finishes the same export."""
    sources = {path.name: path for path in files}

    def is_ours(path: Path) -> bool:
        if path.name in sources:
            return not path.is_symlink() and filecmp.cmp(path, sources[path.name], shallow=False)
        return (
            path.read_bytes() == card.encode()
            if path.name == _CARD
            else path.suffix == PARTIAL and path.stem in [*sources, _CARD]
        )

    if destination.exists() and not (destination.is_dir() and all(map(is_ours, destination.iterdir()))):
        raise Refusal(
            f"{destination} already holds something else, so nothing was written.",
            "Give a new or empty folder.",
        )
    with atomic(destination / _CARD) as temporary:
        temporary.write_text(card, encoding="utf-8")
    for name, path in sources.items():
        with atomic(destination / name) as temporary:
            shutil.copyfile(path, temporary)


def _card(chosen: Contender, ranking: Ranking, settings: Settings, target: Target) -> str:
    origin, kind = chosen.origin, kind_reading(chosen.origin.config)
    shape = kind.read_shape(origin.config, target)
    source = "trained with eagle3pipe"
    if origin.source:
        copied = (
            f"`{origin.source}`, revision `{origin.commit}`" if origin.commit else "a draft from elsewhere"
        )
        source = f"a copy of {copied}, measured with eagle3pipe"
    facts = (
        shape_facts(shape, read_layer_ids(origin.config, target), target) | {"origin": source} | origin.facts
    )
    facts["oldest vLLM"] = (
        f"{kind.oldest_vllm(shape)} by its source; the oldest that has been run is {_OLDEST_RUN}"
    )
    # The user's own flags may hold paths, so the command has only what the target needs.
    bare = Settings(
        model=settings.model,
        engine=settings.engine.model_copy(update={"flags": {}, "args": [], "env": {}}),
        evaluate=settings.evaluate,
    )
    speculation = kind.speculation(Path("THIS_FOLDER"), target)
    command = serve_command(bare, target, speculation).replace(target.path, public_name(target))
    library = kind.library if f"{kind.library}_config" in origin.config else None
    return model_card(target, library, command, facts, _scores(chosen, ranking))


def _scores(chosen: Contender, ranking: Ranking) -> str:
    """Sources are left out, since their names come from the data."""
    if (score := chosen.score) is None:
        return "\nIt has not been measured.\n"
    figures = score.figures
    rows = {"all": figures} | {
        f"context of {label} tokens": each for label, each in figures.get("by_context_length", {}).items()
    }
    rows |= {f"draft tokens: {label}": each for label, each in figures.get("by_draft_tokens", {}).items()}
    text = "\n## Acceptance length\n\n"
    text += f"Tokens for each pass of the target, replayed on {describe_measurement(figures)}.\n"
    text += "".join(f"{doubt}\n" for doubt in served_doubts(chosen))
    if chosen.is_flattered:
        text += "These weights were chosen on the same prompts, which flatters the figures a little.\n"
    for other in ranking.ranked if chosen.ranked else []:
        if other.name == ranking.baseline != chosen.name and other.score:
            lead, name = (
                lead_of(score, other.score),
                f"`{other.origin.source}`" if other.origin.commit else "draft",
            )
            text += (
                "The baseline {} has {:.3f}; the difference is {:+.3f} (95%: {:+.3f} to {:+.3f}).\n".format(
                    name, other.score.length, lead["difference"], *lead["difference_interval"]
                )
            )
    text += "\n| | acceptance length | 95% interval | prompts |\n| --- | --- | --- | --- |\n"
    for label, each in rows.items():
        low, high = each["confidence_interval"]
        text += (
            f"| {label} | {each['acceptance_length']:.3f} | {low:.2f} to {high:.2f} | {each['samples']:,} |\n"
        )
    return text
