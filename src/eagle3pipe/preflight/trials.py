"""Checks that run the target's own code on a miniature, to see that ours computes the same."""

from contextlib import suppress

from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding
from eagle3pipe.preflight.children import remembered, source_digest, versions
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target
from eagle3pipe.target.head import HeadRule, find_head_rule
from eagle3pipe.target.weights import FITTED, missing_weights, needed_tensors, read_tensor, weight_map


def _inputs(case: PreflightContext) -> list[object]:
    software = [versions("transformers", "torch"), source_digest("target"), source_digest("engine/embedded")]
    return [case.target.fingerprint, case.settings.model.trust_remote_code, software]


def check_head(case: PreflightContext) -> Finding:
    target = case.target
    stored = target.has_tensors and case.settings.redo != "fetch"

    def measure() -> Finding:
        rule = find_head_rule(target, case.settings.model.trust_remote_code)
        if rule is None:
            return Finding(
                "warn",
                f"transformers cannot run {target.architecture or 'this model'}, so its final norm and head "
                "are taken to be like Llama's.",
                "None is needed: the canary holds them against the engine's log-probabilities.",
            )
        if not (stored and missing_weights(target)) and _lists_its_tensors(target):
            needed_tensors(target, rule.may_tie)
        if stored and _stored_norm_is_wrong(target, rule):
            return Finding(
                "fail",
                f"The final norm in {target.tensors} does not give the model's logits.",
                "Run once with redo=fetch and, if training has begun, once with redo=train. Shards stay.",
            )
        weight = "one plus its weight" if rule.offset else "its weight"
        scale = f", times {rule.scale:.4g}" if rule.scale != 1 else ""
        return Finding("pass", f"The logits are the head applied to an RMS norm with {weight}{scale}.")

    inputs = [_inputs(case), stored and target.tensors.stat().st_mtime_ns]
    return remembered("head", inputs, measure, slow=False)


def _lists_its_tensors(target: Target) -> bool:
    with suppress(Refusal):  # for `weights` to report
        return bool(weight_map(target))
    return False


def _stored_norm_is_wrong(target: Target, rule: HeadRule) -> bool:
    """An earlier release may have stored the norm without fitting it to the model, and it is never redone."""
    import torch
    from safetensors import safe_open

    with safe_open(target.tensors, "pt") as tensors:
        if FITTED in tensors.metadata():
            return False
        stored = tensors.get_tensor("norm").float()
    if missing_weights(target):  # and a folder that only has to train must not need the hub
        raise CannotRun("The stored final norm can be checked only where the model's weights are.")
    return not torch.allclose(stored, read_tensor(target, "norm", rule).float())


def check_embedded(case: PreflightContext) -> Finding:
    target, length = case.target, case.settings.data.max_length

    def compare() -> Finding:
        from eagle3pipe.engine.embedded.trial import find_fault

        name = target.architecture or "this model"
        if fault := find_fault(target, case.settings.model.trust_remote_code, length):
            message = f"The embedded engine cannot run {name}. On a miniature of it: {fault}."
            return Finding("fail", message, "Set engine.backend=vllm.")
        return Finding(
            "pass", f"On a miniature of {name}, the embedded engine computes what transformers does."
        )

    return remembered("embedded", [_inputs(case), length], compare, slow=False)
