"""Checks that training will start once the states are there: our calls, the draft, and a trial step."""

import importlib.util
import json
import math
import sys
from dataclasses import asdict
from pathlib import Path

from eagle3pipe.preflight.api.calls import Checker
from eagle3pipe.preflight.builds import own_torch
from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import CannotRun, Finding, some
from eagle3pipe.preflight.children import (
    PACKAGE,
    failed,
    gpu_setup,
    remembered,
    run_probe,
    source_digest,
    stamp,
    versions,
)
from eagle3pipe.preflight.vllm import describe
from eagle3pipe.target.facts import Target
from eagle3pipe.training.shape import Shape, tensor_shapes
from eagle3pipe.training.sizes import planned_shape
from eagle3pipe.units import show_bytes

_LIBRARIES = ("speculators", "torch", "transformers", "triton")
_REINSTALL = "Install the tested versions from constraints.txt; scripts/run does that in a new .venv."


def _speculators() -> Path | None:
    spec = importlib.util.find_spec("speculators")
    return Path(spec.origin).parent if spec and spec.origin else None


def check_speculators_api(case: Case) -> Finding:
    library = _speculators()
    if library is None:
        return Finding("fail", f"{sys.executable} has no speculators.", _REINSTALL)
    name = " ".join(["speculators", *versions("speculators")[:1]])

    def compare() -> Finding:
        checker = Checker(PACKAGE, library)
        if mismatches := checker.mismatches(checker.importers):
            return Finding("fail", describe(f"Our calls do not fit {name}", mismatches), _REINSTALL)
        return Finding("pass", f"Our calls fit {name}.")

    return remembered("speculators_api", [source_digest(""), stamp(library)], compare, slow=False)


def _shape(case: Case) -> Shape:
    return planned_shape(case.settings.draft, case.settings.train, case.target, case.settings.run_dir)


def _draft_inputs(case: Case) -> list[object]:
    target = case.target
    sizes = [target.hidden_size, target.vocab_size, target.max_positions]
    return [asdict(_shape(case)), sizes, sys.executable, versions(*_LIBRARIES), source_digest("training")]


def check_draft(case: Case) -> Finding:
    shape, target = _shape(case), case.target
    expected = tensor_shapes(shape, target.hidden_size)

    def build() -> Finding:
        try:
            built = _build_on_meta(shape, target)
        except Exception as error:  # a broken install may raise anything on import
            fix = f"Correct the draft setting that the message names, if it names one. {_REINSTALL}"
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:600].rstrip(".")
            return Finding("fail", f"The draft does not build: {cause}.", fix)
        if odd := [name for name, size in expected.items() if built.get(name) != size]:
            return Finding("fail", f"speculators builds a draft that differs in {some(odd)}.", _REINSTALL)
        return Finding(
            "pass",
            f"The draft builds: {sum(map(math.prod, expected.values())) / 1e6:,.1f} million parameters, "
            f"{shape.heads} heads of {shape.head_dim}, {shape.vocab_size:,} tokens.",
        )

    return remembered("draft", _draft_inputs(case), build, slow=False)


def _build_on_meta(shape: Shape, target: Target) -> dict[str, tuple[int, ...]]:
    """In this process, which needs the same imports for the export: a child would pay for them again."""
    import torch
    from speculators.models.eagle3 import Eagle3DraftModel

    from eagle3pipe.training.model import config_of

    with torch.device("meta"):
        model = Eagle3DraftModel(config_of(shape, target, [0, 1, 2]))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def check_train_step(case: Case) -> Finding:
    case.require_the_machine()
    settings, cards, torch = case.settings, case.train_cards[:1], own_torch()
    if not (cards and torch and torch.cuda) and not settings.preflight.rehearse:
        raise CannotRun("Training runs on the CPU, where a step is tried only with preflight.rehearse=true.")
    given = {
        "model": {"path": settings.model.path},
        "run": {"dir": str(settings.run_dir)},
        "data": {"max_length": settings.data.max_length},
        "draft": settings.draft.without(),
        "train": settings.train.without(),
    }

    def step() -> Finding:
        if case.holders(cards):
            raise CannotRun("Our resident engine fills the GPUs.")
        command = [
            sys.executable,
            "-m",
            "eagle3pipe.training.probe",
            str(case.target.folder),
            json.dumps(given),
        ]
        with case.gpu_turn:
            outcome = run_probe(case, command, case.train_env)
        if outcome.status:
            fix = "Change the train or draft setting that the message names, or repair what it names."
            message = f"A training step on random states fails: {outcome.cause}."
            return failed(case, "train_step", outcome, message, fix)
        answer = outcome.answer
        if cards and torch and torch.cuda and answer["device"] == "cpu":
            return Finding("fail", "torch cannot use the GPUs, and would train on the CPU.", "See `driver`.")
        memory = f" in {show_bytes(answer['memory_bytes'])}" if answer["memory_bytes"] else ""
        return Finding("pass", f"A step of {answer['tokens']:,} tokens runs on {answer['device']}{memory}.")

    train = settings.train.without("epochs", "max_steps", "lr", "warmup", "seed", "checkpoint_every")
    inputs = [_draft_inputs(case), train, settings.data.max_length, gpu_setup(case, case.train_env)]
    return remembered("train_step", inputs, step)
