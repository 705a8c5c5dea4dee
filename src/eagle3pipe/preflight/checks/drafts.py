"""Checks of the draft that is to be trained, and of those that the user gave to start from or to measure."""

import importlib.metadata
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from eagle3pipe.apicheck.mismatches import find_mismatches, show_mismatches
from eagle3pipe.drafts.eagle3.draft import DraftSpec
from eagle3pipe.drafts.eagle3.layer_ids import KEY
from eagle3pipe.drafts.eagle3.shape import Shape
from eagle3pipe.drafts.eagle3.window import length_warning, window_for
from eagle3pipe.drafts.io.given import GivenDraft, find_warm_start
from eagle3pipe.engine.serve_commands import served_length
from eagle3pipe.preflight.cache import PACKAGE, remembered, stamp
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import Finding, refusals
from eagle3pipe.preflight.hardware import package_folder
from eagle3pipe.states import DRAFT_LAYERS
from eagle3pipe.store.training import length_of
from eagle3pipe.system.errors import Refusal, one_line
from eagle3pipe.system.units import short_list
from eagle3pipe.target.facts import Target
from eagle3pipe.target.weights import TargetTensors

_REINSTALL = "Install the tested versions from constraints.txt; scripts/run does that in a new .venv."
_ENOUGH_LENGTHS = 100  # extracted sequences, from which on their lengths replace data.max_length


def check_draft(context: PreflightContext) -> Finding:
    settings, target, shape = context.settings, context.target, context.shape
    source = None if context.has_checkpoint else settings.train.init_from

    def probe() -> Finding:
        if source is not None:  # download and read it, as training will
            find_warm_start(source, settings.run_dir).weights(target)
        try:
            _build_on_meta(shape, target)
        except Refusal:
            raise
        except Exception as error:  # a broken install may raise anything on import
            fix = f"Correct the draft setting that the message names, if it names one. {_REINSTALL}"
            cause = one_line(f"{type(error).__name__}: {error}", 600)
            return Finding("fail", f"The draft does not build: {cause}.", fix)
        parameters = shape.parameters(target.hidden_size)
        size = f"{parameters / 1e6:,.1f} million parameters"
        if not settings.train.train_head:
            trained = parameters - shape.vocab_size * target.hidden_size
            size += f" ({trained / 1e6:,.1f} million trained, the rest a frozen head)"
        message = f"The draft builds: {size}, {shape.describe()}, {shape.vocab_size:,} tokens."
        if source:
            message += f" The weights of {source} are whole and fit it."
        return Finding("pass", message)

    is_local = source and Path(source).expanduser().exists()
    inputs = [draft_inputs(context), settings.train.train_head, source, is_local]
    return remembered("draft", inputs, probe, slow=source is not None)


def draft_inputs(context: PreflightContext) -> list[object]:
    """What a remembered probe of the draft depends on."""
    settings = context.settings
    source = settings.train.init_from
    start = find_warm_start(source, settings.run_dir).digest if source else None
    return [context.target.fingerprint, asdict(context.shape), settings.draft.without(), start]


def _build_on_meta(shape: Shape, target: Target) -> None:
    """Builds the draft without memory, and in this process, which needs the same imports for the export."""
    import torch

    from eagle3pipe.drafts.ops.weights import Matrix

    meta = torch.device("meta")
    table = torch.empty(target.vocab_size, target.hidden_size, device=meta)
    sizes = shape.tensors(target.hidden_size)
    weights = {name: torch.empty(size, device=meta) for name, size in sizes.items()}
    spec = DraftSpec(shape, list(range(DRAFT_LAYERS)), list(range(shape.vocab_size)))
    model = spec.build(target, TargetTensors(table, table, table[0]), weights, train_head=True)
    model.fast_weights(meta, torch.float32, Matrix)
    with TemporaryDirectory() as folder:
        shape.write_config(target, spec.layer_ids, "bfloat16", Path(folder) / "config.json")


def unread_drafts(context: PreflightContext) -> list[GivenDraft]:
    """The drafts to measure whose weights are still needed."""
    return context.find_unread_drafts() if context.will("evaluate") and context.find_drafts() else []


def check_measured_drafts(context: PreflightContext) -> Iterator[Finding]:
    """Downloads and reads the drafts to measure, as evaluation will."""
    drafts = unread_drafts(context)
    optional = context.find_drafts()[-1] if context.settings.evaluate.baseline_is_optional else None
    for draft in drafts:
        try:
            problems = refusals(draft.check, context.target)
        except OSError as error:
            fix = "Check the space and the permissions there; HF_HOME moves the cache."
            problems = [Finding("fail", f"{draft.title} could not be stored or read ({error}).", fix)]
        if draft is optional:
            fix = "The run goes on, and tries again at its end. evaluate.baseline=null leaves it out."
            problems = [Finding("warn", problem.message, fix) for problem in problems]
        yield from problems
    sources = short_list([draft.source for draft in drafts])
    yield Finding("pass", f"The weights of {sources} are whole and fit the model.")


def named_drafts(context: PreflightContext) -> list[GivenDraft]:
    """The warm start and the drafts to measure, as far as the remaining stages read them."""
    settings = context.settings
    drafts = []
    if context.will("train") and settings.train.init_from:
        drafts.append(find_warm_start(settings.train.init_from, settings.run_dir))
    if context.will("evaluate"):
        drafts += context.find_drafts()
    return list({draft.digest: draft for draft in drafts}.values())


def check_draft_layers(context: PreflightContext) -> Iterator[Finding]:
    """Whether vLLM and SGLang would give a draft that the user named the same layers."""
    fix = (
        "`eagle3pipe export` writes them for either server. If it was trained on others, put those under "
        f"{KEY} at the top of a copy of its config.json."
    )
    for draft in named_drafts(context):
        if doubt := draft.layer_doubt(context.target):
            yield Finding("warn", doubt, fix)
        else:
            yield Finding("pass", f"{draft.source} reads layers {draft.layer_ids(context.target)}.")


def check_speculators_api(context: PreflightContext) -> Finding:
    library = package_folder("speculators")
    if library is None:
        return Finding("fail", f"{sys.executable} has no speculators.", _REINSTALL)

    def probe() -> Finding:
        versions = [found.version for found in importlib.metadata.distributions(name="speculators")]
        name = " ".join(["speculators", *versions[:1]])
        if mismatches := find_mismatches(PACKAGE, library, importers_only=True):
            return Finding("fail", f"Our calls do not fit {name}:\n{show_mismatches(mismatches)}", _REINSTALL)
        return Finding("pass", f"Our calls fit {name}.")

    return remembered("speculators_api", stamp(library.rglob("*.py")), probe, slow=False)


def check_window(context: PreflightContext) -> Finding:
    """Whether the draft will cope with the longest context that its server takes."""
    settings, shape = context.settings, context.shape
    reach = f"the last {shape.window:,}" if shape.window else "all"
    attends = f"The draft attends to {reach} tokens."
    if settings.train.init_from is not None:
        return Finding("pass", f"{attends} The length that its start was trained on is not known.")
    lengths = _extracted_lengths(context)
    if settings.draft.window == "auto" and shape.takes_window:
        guess = f": about {window_for(lengths):,} tokens" if lengths else ""
        return Finding("pass", f"The draft gets a window that suits its samples' lengths{guess}.")
    trained = length_of(lengths) if lengths else settings.data.max_length
    if found := length_warning(shape, trained, served_length(settings, context.target)):
        return Finding("warn", *found)
    return Finding("pass", f"{attends} Its samples have up to {trained:,}.")


def _extracted_lengths(context: PreflightContext) -> list[int]:
    split = context.prepared.training
    if split is None:
        return []
    lengths: list[int] = split.index.ledger().sequences["length"].tolist()
    return lengths if len(lengths) >= min(_ENOUGH_LENGTHS, len(split.ids)) else []
