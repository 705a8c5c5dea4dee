"""Checks that training will start once the states are there: our calls, and the draft."""

import importlib.util
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from eagle3pipe.drafts.blueprint import DraftSpec
from eagle3pipe.drafts.given import find_warm_start
from eagle3pipe.drafts.shape import Shape
from eagle3pipe.preflight.api import find_mismatches
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding, refusals, some, worst
from eagle3pipe.preflight.children import PACKAGE, remembered, source_digest, stamp, versions
from eagle3pipe.preflight.vllm import describe
from eagle3pipe.states import DRAFT_LAYERS
from eagle3pipe.store.checkpoints import read_position
from eagle3pipe.system.errors import Refusal, one_line
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import TargetTensors

_LIBRARIES = ("speculators", "torch", "transformers", "triton")
_REINSTALL = "Install the tested versions from constraints.txt; scripts/run does that in a new .venv."


def _speculators() -> Path | None:
    spec = importlib.util.find_spec("speculators")
    return Path(spec.origin).parent if spec and spec.origin else None


def check_speculators_api(case: PreflightContext) -> Finding:
    library = _speculators()
    if library is None:
        return Finding("fail", f"{sys.executable} has no speculators.", _REINSTALL)
    name = " ".join(["speculators", *versions("speculators")[:1]])

    def compare() -> Finding:
        if mismatches := find_mismatches(PACKAGE, library, importers_only=True):
            return Finding("fail", describe(f"Our calls do not fit {name}", mismatches), _REINSTALL)
        return Finding("pass", f"Our calls fit {name}.")

    return remembered("speculators_api", [source_digest(""), stamp(library)], compare, slow=False)


def has_begun(case: PreflightContext) -> bool:
    """Whether the training will go on from a checkpoint."""
    with suppress(Refusal):  # for `data` to report
        if case.settings.redo != "train" and case.prepared and case.prepared.training_folder:
            return read_position(case.prepared.training_folder).step > 0
    return False


def draft_inputs(case: PreflightContext) -> list[object]:
    """What a remembered probe of the draft depends on."""
    target = case.target
    sizes = [target.hidden_size, target.vocab_size, target.max_positions]
    software = [sys.executable, versions(*_LIBRARIES), source_digest("training"), source_digest("drafts")]
    source = case.settings.train.init_from
    return [
        asdict(case.shape),
        sizes,
        source and find_warm_start(source, case.settings.run_dir).digest,
        software,
    ]


def check_draft(case: PreflightContext) -> Finding:
    shape, target, train_head = case.shape, case.target, case.settings.train.train_head
    source = None if has_begun(case) else case.settings.train.init_from

    def build() -> Finding:
        if source is not None:  # download and read it, as training will
            find_warm_start(source, case.settings.run_dir).weights(target)
        try:
            _build_on_meta(shape, target)
        except Refusal:
            raise
        except Exception as error:  # a broken install may raise anything on import
            fix = f"Correct the draft setting that the message names, if it names one. {_REINSTALL}"
            cause = one_line(f"{type(error).__name__}: {error}", 600)
            return Finding("fail", f"The draft does not build: {cause}.", fix)
        total, head = shape.parameters(target.hidden_size), shape.vocab_size * target.hidden_size
        size = f"{total / 1e6:,.1f} million parameters"
        if not train_head:
            size += f" ({(total - head) / 1e6:,.1f} million trained, the rest a frozen head)"
        return Finding(
            "pass",
            f"The draft builds: {size}, {shape.describe()}, {shape.vocab_size:,} tokens."
            + (f" The weights of {source} are whole and fit it." if source else ""),
        )

    inputs = [draft_inputs(case), train_head, source and Path(source).expanduser().exists()]
    return remembered("draft", inputs, build, slow=source is not None)


def check_given_drafts(case: PreflightContext) -> Finding:
    """Downloads and reads the drafts to measure, as evaluation will."""
    drafts, problems = case.find_unread(), []
    optional = case.find_given()[-1] if case.settings.evaluate.baseline_is_optional else None
    for draft in drafts:
        try:
            found = refusals(draft.check, case.target)
        except OSError as error:
            cause = f"{draft.title} could not be stored or read ({error})."
            found = [
                Finding("fail", cause, "Check the space and the permissions there; HF_HOME moves the cache.")
            ]
        for problem in found:
            if draft is optional:
                fix = "The run goes on, and tries again at its end. evaluate.baseline=null leaves it out."
                problem = Finding("warn", problem.message, fix)
            problems.append(problem)
    sources = some([each.source for each in drafts])
    return worst(problems, f"The weights of {sources} are whole and fit the model.")


def _build_on_meta(shape: Shape, target: Target) -> None:
    """Not in a child: this process needs the same slow imports for the export anyway."""
    import torch

    from eagle3pipe.drafts.step.matrix import Matrix

    width, meta = target.hidden_size, torch.device("meta")
    table = torch.empty(target.vocab_size, width, device=meta)
    weights = {name: torch.empty(size, device=meta) for name, size in shape.tensors(width).items()}
    blueprint = DraftSpec(shape, list(range(DRAFT_LAYERS)), list(range(shape.vocab_size)))
    model = blueprint.build(target, TargetTensors(table, table, table[0]), weights, train_head=True)
    blueprint.kind.fast_step(model, meta, torch.float32, Matrix)
