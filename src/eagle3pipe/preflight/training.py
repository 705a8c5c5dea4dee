"""Checks that training will start once the states are there: our calls, and the draft."""

import importlib.util
import math
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from eagle3pipe.errors import Refusal
from eagle3pipe.preflight.api.calls import Checker
from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import Finding, some
from eagle3pipe.preflight.children import PACKAGE, remembered, source_digest, stamp, versions
from eagle3pipe.preflight.data import prepared
from eagle3pipe.preflight.vllm import describe
from eagle3pipe.target.facts import Target
from eagle3pipe.training.job import read_position
from eagle3pipe.training.shape import Shape, tensor_shapes
from eagle3pipe.training.sizes import planned_shape
from eagle3pipe.training.warm_start import find_warm_start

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


def has_begun(case: Case) -> bool:
    """Whether the training will go on from a checkpoint."""
    with suppress(Refusal):  # for `data` to report
        if case.settings.redo != "train" and prepared(case):
            return read_position(case.artifacts.training_folder).step > 0
    return False


def draft_inputs(case: Case) -> list[object]:
    target = case.target
    sizes = [target.hidden_size, target.vocab_size, target.max_positions]
    software = [sys.executable, versions(*_LIBRARIES), source_digest("training")]
    source = case.settings.train.init_from
    return [
        asdict(_shape(case)),
        sizes,
        source and find_warm_start(source, case.settings.run_dir).digest,
        software,
    ]


def check_draft(case: Case) -> Finding:
    shape, target = _shape(case), case.target
    expected = tensor_shapes(shape, target.hidden_size)

    source = None if has_begun(case) else case.settings.train.init_from

    def build() -> Finding:
        if source is not None:  # all that training will do with it, the download included
            find_warm_start(source, case.settings.run_dir).weights(target)
        try:
            built = _build_on_meta(shape, target)
        except Refusal:
            raise
        except Exception as error:  # a broken install may raise anything on import
            fix = f"Correct the draft setting that the message names, if it names one. {_REINSTALL}"
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:600].rstrip(".")
            return Finding("fail", f"The draft does not build: {cause}.", fix)
        if odd := [name for name, size in expected.items() if built.get(name) != size]:
            return Finding("fail", f"speculators builds a draft that differs in {some(odd)}.", _REINSTALL)
        return Finding(
            "pass",
            f"The draft builds: {sum(map(math.prod, expected.values())) / 1e6:,.1f} million parameters, "
            f"{shape.heads} heads of {shape.head_dim}, {shape.vocab_size:,} tokens."
            + (f" The weights of {source} are whole and fit it." if source else ""),
        )

    inputs = [draft_inputs(case), source and Path(source).expanduser().exists()]
    return remembered("draft", inputs, build, slow=source is not None)


def _build_on_meta(shape: Shape, target: Target) -> dict[str, tuple[int, ...]]:
    """In this process, which needs the same imports for the export: a child would pay for them again."""
    import torch
    from speculators.models.eagle3 import Eagle3DraftModel

    from eagle3pipe.training.model import config_of
    from eagle3pipe.training.step.weights import check_supported

    with torch.device("meta"):
        model = Eagle3DraftModel(config_of(shape, target, [0, 1, 2]))
    check_supported(model)
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
