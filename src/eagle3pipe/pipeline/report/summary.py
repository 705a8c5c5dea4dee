"""The closing summary, as labelled lines."""

import numpy as np

from eagle3pipe.data.prepare import describe
from eagle3pipe.files import read_json
from eagle3pipe.pipeline.run import Run
from eagle3pipe.pipeline.status import extracted
from eagle3pipe.store.ids import Mask
from eagle3pipe.store.record import loads_of
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.split import Split


def summary_lines(run: Run) -> list[tuple[str, str]]:
    at, ran = run.artifacts, run.stage_names
    lines = []
    if "prepare" in ran:
        lines.append(("Data", describe(SampleSet(at.samples_folder))))
    if "extract" in ran:
        lines.append(("Extracted", describe_extraction(run)))
    if "evaluate" in ran:
        figures = read_json(at.root / "evaluation.json")
        low, high = figures["confidence_interval"]
        measured = f"{figures['samples']:,} prompts, {figures['draft_tokens']} draft tokens"
        lines.append(
            (
                "Acceptance length",
                f"{figures['acceptance_length']:.3f} (95%: {low:.2f} to {high:.2f}; {measured})",
            )
        )
        if served := figures.get("served"):
            rates = served["tokens_per_second"], served["tokens_per_second_without_draft"]
            speed = "{:.1f} tokens/s with the draft and {:.1f} without".format(*rates)
            lines.append(("Served by vLLM", f"{served['acceptance_length']:.3f}; {speed}"))
            lines += [("WARNING", warning) for warning in served["warnings"]]
        lines.append(("Report", str(at.root / "report.html")))
    if "export" in ran:
        lines.append(("Draft", str(at.root / "draft")))
        lines.append(("Serve it", at.serve_command(at.root / "draft")))
    if ran[-1] != "evaluate":
        lines.append(("Stopped after", f"{ran[-1]}; repeat the command without until= to go on"))
    return lines


def describe_extraction(run: Run) -> str:
    splits, parts = (run.artifacts.training, run.artifacts.evaluation), extracted(run.record)
    samples, tokens = sum(int(part.held.sum()) for part in parts), sum(part.tokens for part in parts)
    found = [f"{samples:,} samples, {tokens:,} tokens"]
    if cut_off := sum(_cut_off(split, part.held) for split, part in zip(splits, parts, strict=True)):
        found.append(f"{cut_off:,} answers cut off by length")
    if set_aside := sum(int((~split.usable()).sum()) for split in splits):
        found.append(f"{set_aside:,} set aside (see shards/*/set_aside.json)")
    return "; ".join([*found, f"model loads: {len(loads_of(run.record.folder))}"])


def _cut_off(split: Split, held: Mask) -> int:
    return int(split.ids.among(split.answers.cut_off_ids())[np.flatnonzero(held)].sum())
