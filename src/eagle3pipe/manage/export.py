"""`eagle3pipe export`: a draft as a folder of its own, with a card that can be published."""

from pathlib import Path

from eagle3pipe.data.seen import load_seen, seen_as_json
from eagle3pipe.drafts.eagle3.draft import WEIGHTS_FILE
from eagle3pipe.drafts.eagle3.window import length_warning
from eagle3pipe.drafts.io.card import model_card, public_name, shape_facts
from eagle3pipe.drafts.io.copies import write_copy
from eagle3pipe.drafts.io.given import SEEN_FILE, GivenDraft, still_holds
from eagle3pipe.engine.serve_commands import served_length
from eagle3pipe.manage.export_formats import EXPORT_FORMATS, ExportFormat
from eagle3pipe.report.ranking import RankedDraft, Ranking
from eagle3pipe.report.verdict import describe_measurement, served_doubts, too_slow
from eagle3pipe.settings import Settings
from eagle3pipe.store.record import RunRecord
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import stored_json
from eagle3pipe.system.units import counted
from eagle3pipe.target.resolve import stored_target
from eagle3pipe.target.weights import read_header

_CARD = "README.md"


def export_to_folder(run_dir: Path, destination: Path, name: str | None, format_name: str) -> list[str]:
    """Returns what to tell the user."""
    record = RunRecord.load(run_dir)
    ranking = Ranking(record)
    destination = destination.expanduser().absolute()
    chosen = ranking.named(name) if name else _best(ranking, run_dir)
    folder = run_dir / "target" / chosen.origin.target if chosen.origin.target else record.artifact("target")
    if folder is None or not folder.exists():
        raise Refusal(
            f"{run_dir} no longer has its target's files.", "Repeat the run's command with until=prepare."
        )
    settings, target = _serving_settings(chosen, ranking), stored_target(folder)
    export = EXPORT_FORMATS[format_name](_as_measured(chosen, ranking.title(chosen)), target)
    command = export.command(settings, destination)  # first, since it may refuse
    contents = export.contents() | {_CARD: _card(export, chosen, ranking, settings).encode()}
    if not chosen.origin.commit and (seen := load_seen(export.draft, run_dir, settings.model, target)):
        contents[SEEN_FILE] = stored_json(seen_as_json(seen)).encode()
    write_copy(destination, contents)
    said = [f"Exported {ranking.title(chosen)} to {destination}.", *served_doubts(chosen)]
    if slow := too_slow(chosen, ranking):
        said.append(f"Serving it is not recommended: it {slow}.")
    unranked = len(ranking.drafts) - len(ranking.ranked)
    if unranked and ranking.ranked and not name:
        said.append(
            f"{counted(unranked, 'draft is', 'drafts are')} not ranked; `eagle3pipe drafts` says why."
        )
    shape, served = export.draft.shape(target), served_length(settings, target)
    if warning := length_warning(shape, chosen.origin.trained_length, served):
        said.append(" ".join(warning))
    return [*said, f"{'To try it anyway' if slow else 'Serve it'}: {command}"]


def _best(ranking: Ranking, run_dir: Path) -> RankedDraft:
    if ranking.ranked or len(ranking.drafts) == 1:
        return ranking.drafts[0]
    if not ranking.drafts:
        raise Refusal(f"{run_dir} has no draft yet.", "Let a `train` or `evaluate` there run to its end.")
    names = ", ".join(each.name for each in ranking.drafts)
    raise Refusal(f"None of the drafts of {run_dir} has been measured.", f"Choose with --draft: {names}.")


def _serving_settings(chosen: RankedDraft, ranking: Ranking) -> Settings:
    """Return the settings of the last command that ranked, measured or made the draft."""
    score = ranking.latest if chosen.is_ranked else chosen.score
    stored = ranking.folder.manifest(score.evaluation.folder if score else chosen.folder).command.settings
    if not stored:
        raise Refusal(f"{ranking.folder.root} has lost its settings.", "Repeat the run's command.")
    return Settings(**stored | {"run": {"dir": str(ranking.folder.root)}})  # the folder may have moved


def _as_measured(chosen: RankedDraft, title: str) -> GivenDraft:
    origin = chosen.origin
    files = origin.files or {WEIGHTS_FILE: []}
    draft = GivenDraft(chosen.path, origin.commit, chosen.name, origin.config, files, title)
    if origin.commit:
        return draft
    # Without the files' sizes and times, their contents are read.
    if origin.source and not still_holds(chosen.folder, chosen.name, origin.config, {}):
        raise Refusal(
            f"{chosen.folder} is gone, or no longer holds the draft that was measured.",
            "Put it back, or choose another with --draft.",
        )
    for name in files:
        read_header(draft.path(name))
    return draft


def _card(export: ExportFormat, chosen: RankedDraft, ranking: Ranking, settings: Settings) -> str:
    origin, draft, target = chosen.origin, export.draft, export.target
    if origin.commit:
        source = f"a copy of `{origin.source}`, revision `{origin.commit}`, measured with eagle3pipe"
    elif origin.source:
        source = "a copy of a draft from elsewhere, measured with eagle3pipe"
    else:
        source = "trained with eagle3pipe"
    facts = shape_facts(draft.shape(target), draft.layer_ids(target), target)
    facts |= {"origin": source} | origin.facts | export.facts()
    # The user's own flags may hold paths, so the command has only what the target needs.
    bare = Settings(
        model=settings.model,
        engine=settings.engine.model_copy(update={"flags": {}, "args": [], "env": {}}),
        evaluate=settings.evaluate,
    )
    command = export.command(bare, Path("THIS_FOLDER")).replace(target.path, public_name(target))
    warning = length_warning(draft.shape(target), origin.trained_length, target.max_positions)
    scores = _scores(chosen, ranking)
    return model_card(target, export.library(), command, facts, warning, scores, export.server)


def _scores(chosen: RankedDraft, ranking: Ranking) -> str:
    """Sources are left out, since their names come from the data."""
    score = chosen.score
    if score is None:
        return "\nIt has not been measured.\n"
    figures = score.figures
    rows = {"all": figures} | {
        f"context of {label} tokens": each for label, each in figures.get("by_context_length", {}).items()
    }
    rows |= {f"draft tokens: {label}": each for label, each in figures.get("by_draft_tokens", {}).items()}
    text = "\n## Acceptance length\n\n"
    text += (
        "The mean number of tokens that one pass of the target yields with this draft; without a draft it "
        f"is 1. It was measured by replaying the target's answers: {describe_measurement(figures)}.\n"
    )
    text += "".join(f"{doubt}\n" for doubt in served_doubts(chosen))
    if slow := too_slow(chosen, ranking):
        text += f"**Serving it is not recommended:** it {slow}.\n"
    if chosen.is_flattered:
        text += "These weights were chosen on the same prompts, which flatters the figures a little.\n"
    for other in ranking.ranked:
        lead = ranking.lead(chosen, other) if other.name == ranking.baseline else None
        if lead and other.score:
            low, high = lead["difference_interval"]
            name = f"`{other.origin.source}`" if other.origin.commit else "draft"
            text += (
                f"The baseline {name} has {other.score.acceptance_length:.3f}; the difference is "
                f"{lead['difference']:+.3f} (95%: {low:+.3f} to {high:+.3f}).\n"
            )
    text += "\n| | acceptance length | 95% interval | prompts |\n| --- | --- | --- | --- |\n"
    for label, each in rows.items():
        low, high = each["confidence_interval"]
        text += (
            f"| {label} | {each['acceptance_length']:.3f} | {low:.2f} to {high:.2f} | {each['samples']:,} |\n"
        )
    return text
