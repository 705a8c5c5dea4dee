"""Checks of the target's files, and of the settings that must suit them."""

from eagle3pipe.preflight.case import Case
from eagle3pipe.preflight.check import Finding
from eagle3pipe.target.weights import needed_tensors


def check_model(case: Case) -> Finding:
    target = case.target
    return Finding(
        "pass", f"{target.architecture}: {target.num_layers} layers of width {target.hidden_size}."
    )


def check_tensors(case: Case) -> Finding:
    return Finding("pass", ", ".join(name for name, _ in needed_tensors(case.target).values()))


def check_layers(case: Case) -> Finding:
    return Finding("pass", f"Layers {case.target.layer_ids(case.settings.model.layer_ids)}.")
