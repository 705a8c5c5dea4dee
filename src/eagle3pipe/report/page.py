"""`report.html`, which holds no text of the data, and `examples.html`. They need no network or other file."""

from pathlib import Path
from typing import Any

import jinja2

from eagle3pipe.drafts.io.card import versions
from eagle3pipe.evaluation.figures import load_replayed, readable_example
from eagle3pipe.pipeline.evaluating import measurements
from eagle3pipe.pipeline.origins import describe_answers
from eagle3pipe.pipeline.run import Run
from eagle3pipe.preflight.findings import CheckResult, by_importance
from eagle3pipe.report.charts import training_charts
from eagle3pipe.report.drift import refreshes, weeks
from eagle3pipe.report.ranking import RankedDraft
from eagle3pipe.report.summary import UNKNOWN_SPEED, EvaluationSummary, describe_extraction, samples_of
from eagle3pipe.report.verdict import FROM_STEP_COSTS, caveats, describe_advice, describe_measurement
from eagle3pipe.store.metrics import read_metrics
from eagle3pipe.system.files import atomic, fingerprint, read_if_whole, read_json
from eagle3pipe.system.redaction import hide, printable
from eagle3pipe.system.units import show_duration

_EXAMPLES = 6  # answers


def write_report(run: Run) -> None:
    artifacts = run.artifacts
    found = EvaluationSummary(run)
    metrics = read_metrics(artifacts.training_folder, sample_ids=False) if artifacts.trains else []
    figures = read_json(artifacts.root / "evaluation.json")
    checks = (read_if_whole(artifacts.root / "preflight.json") or {}).get("checks", [])
    ranking = found.ranking
    content = {
        "name": run.settings.model_name,
        "verdict": found.verdict,
        "drafts": [_row(each, found) for each in ranking.drafts],
        "measurement": describe_measurement(figures),
        "speed": found.speed,
        "draft_tokens": found.draft_tokens,
        "unknown_speed": UNKNOWN_SPEED,
        "from_step_costs": FROM_STEP_COSTS,
        "served_rates": found.served_rates,
        "title": ranking.title(found.measured),
        "evaluation": figures,
        "caveats": caveats(found.measured),
        "refreshes": refreshes(ranking.folder),
        "weeks": weeks(ranking, artifacts.evaluation_split.samples.days()),
        "serve_label": found.serve_label,
        "serve": found.serve_command,
        "sglang": found.sglang_command,
        "length_warnings": found.length_warnings,
        "stages": _stages(run, metrics),
        "data": samples_of(run).summary,
        "extraction": describe_extraction(run),
        "checks": by_importance([CheckResult(**check) for check in checks]),
        "provenance": _provenance(run, found.measured),
        "charts": training_charts(metrics) if metrics else [],
        "advice": describe_advice,
    }
    _write("page.html", artifacts.root / "report.html", content)
    private = {"by_source": figures.get("by_source", {}), "examples": _examples(run)}
    _write("examples.html", artifacts.root / "examples.html", content | private)


def _write(template: str, path: Path, content: dict[str, Any]) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("eagle3pipe.report", "."),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
    )
    page = templates.get_template(template).render(content)
    with atomic(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


def _examples(run: Run) -> list[dict[str, Any]]:
    from eagle3pipe.data.chat.encoding import load_chat

    measurement = measurements(run.artifacts)[0]
    split, draft_tokens = measurement.split, run.settings.evaluate.draft_tokens
    answers = load_replayed(measurement.stored.depths) or []
    decode = load_chat(run.settings.model, run.artifacts.target).decode
    return [
        readable_example(turn, answer, draft_tokens, decode)
        for turn, answer in zip(split.turns(), answers[:_EXAMPLES], strict=False)
        if answer.digest == fingerprint(turn[1])  # a lost answer is generated anew
    ]


def _shown(value: object) -> object:
    """Every value passes here, so none of the user's text reaches the page with its control characters."""
    return value if hasattr(value, "__html__") else printable(hide(str(value)))  # a macro's have passed


def _row(draft: RankedDraft, found: EvaluationSummary) -> dict[str, Any]:
    """Return what the table of drafts in page.html shows of one."""
    marks = found.ranking.marks(draft, found.best)
    if draft is found.measured:
        marks.append("this run")
    return {
        "name": draft.origin.source or draft.name,
        "about": [draft.date, draft.origin.data, found.ranking.overrides(draft)],
        "figures": draft.score and draft.score.figures,
        "lead": found.ranking.lead(draft, found.ranking.ranked[0]),
        "marks": marks,
    }


def _stages(run: Run, metrics: list[dict[str, Any]]) -> list[dict[str, str]]:
    artifacts = run.artifacts
    amounts = {
        "prepare": (samples_of(run).summary["rows"], "rows"),
        "train": (max((line["tokens"] for line in metrics if line["kind"] == "train"), default=0), "tokens"),
        "evaluate": (read_json(artifacts.root / "evaluation.json")["tokens"], "tokens"),
    }
    # Under a budget, most extraction falls in the train stage.
    if artifacts.trains and run.settings.shards.disk_budget is None:
        splits = artifacts.training_split, artifacts.evaluation_split
        extracted = [split.index.ledger().extracted() for split in splits]
        amounts["extract"] = (sum(tokens for _, tokens in extracted), "tokens")
    rows = []
    for name in run.stage_names:
        stage = run.stage_records[name]
        amount, unit = amounts.get(name, (0, ""))
        rate = f"{amount / stage.seconds:,.0f} {unit}/s" if amount and stage.seconds else ""
        rows.append({"name": name, "time": show_duration(stage.seconds), "rate": rate})
    return rows


def _provenance(run: Run, draft: RankedDraft) -> dict[str, str]:
    artifacts, data, train = run.artifacts, run.settings.data, run.settings.train
    layers = artifacts.evaluation_split.store.layout
    recipe = train.model_dump(mode="json", exclude={"devices"}) | {
        "lr": f"{train.peak_lr(artifacts.target.hidden_size):.2g}"
    }
    of_training = {
        "Data": ", ".join(each.path or "the bundled prompts" for each in data.sources),
        "Answers": describe_answers(data),
        "Training": ", ".join(f"{name}={value}" for name, value in recipe.items() if value is not None),
        "Steps": draft.origin.facts.get("training", ""),
    }
    return {
        "Target": f"{artifacts.target.path} at {artifacts.target.revision}",
        "Layers": f"{layers.draft_layers} feed the draft, and {layers.last_layer} gives its training targets "
        "(id i is the input of layer i)",
        **(of_training if artifacts.trains else {}),
        "Evaluation prompts": run.settings.evaluate.path or "the held-out split",
        "Draft": draft.path,
        "Versions": versions(),
    }
