"""Every check, in the report's order. The ids are public: users waive checks by them."""

from collections.abc import Callable
from dataclasses import dataclass

from eagle3pipe.preflight import (
    all_reduce,
    answers,
    architecture,
    collectives,
    data,
    disk,
    draft_layers,
    gpus,
    kernels,
    kv_cache,
    machine,
    memory,
    model,
    plan,
    rehearsal,
    training,
    trials,
    vllm,
    window,
)
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import Finding


@dataclass(frozen=True)
class Entry:
    id: str
    run: Callable[[PreflightContext], Finding]
    needed: Callable[[PreflightContext], object]
    after: tuple[str, ...] = ()  # earlier checks, whose failure makes this one pointless
    despite: tuple[
        str, ...
    ] = ()  # earlier checks, after whose failure it still tries, and skips if it cannot
    slow: bool = False  # it mostly waits for child processes, so later checks go on meanwhile
    on_cards: bool = False  # it runs on the GPUs, so not while the user's server answers on them


def _always(case: PreflightContext) -> bool:
    return True


def _engine(case: PreflightContext) -> bool:
    return case.needs_engine


def _vllm(case: PreflightContext) -> bool:
    return case.needs_vllm


def _embedded(case: PreflightContext) -> bool:
    return case.extracts_here and case.settings.engine.backend == "transformers"


def _trains(case: PreflightContext) -> bool:
    return case.will("train")


def _reads_drafts(case: PreflightContext) -> bool:
    return case.will("evaluate") and bool(case.find_given() and case.find_unread())


def _prepares(case: PreflightContext) -> bool:
    return case.will("prepare")


def _computes(case: PreflightContext) -> bool:
    return case.needs_engine or case.will("train")


def _on_gpus(case: PreflightContext) -> bool:
    return bool(case.engine_cards or case.train_cards) or (case.needs_vllm and not case.vllm_on_cpu)


def _fills_disk(case: PreflightContext) -> bool:
    return case.will("extract", "train")


_ESTIMATED = ("tokenizer", "data", "draft", "weights")  # the plan makes a rough estimate without them

CATALOGUE = [
    Entry("model", model.check_model, _always),
    Entry("weights", model.check_weights, lambda case: case.will("fetch") or case.needs_engine),
    Entry("tensors", model.check_tensors, lambda case: case.will("fetch"), ("model",)),
    Entry(
        "head", trials.check_head, lambda case: case.will("fetch") or _fills_disk(case), ("model", "tensors")
    ),
    Entry("embedded", trials.check_embedded, _embedded, ("model", "head"), on_cards=True),
    Entry("layers", model.check_layers, lambda case: case.will("extract"), ("model",)),
    Entry("length", model.check_length, lambda case: case.will("extract"), ("model",)),
    Entry("tensor_parallel", model.check_tensor_parallel, _engine, ("model",)),
    Entry("kv_cache", kv_cache.check_kv_cache, _engine),
    Entry("draft", training.check_draft, _trains, ("model",)),
    Entry("measured_drafts", training.check_given_drafts, _reads_drafts, ("model",)),
    Entry(
        "draft_layers",
        draft_layers.check_draft_layers,
        draft_layers.named_drafts,
        ("model", "draft", "measured_drafts"),
    ),
    Entry(
        "speculators_api",
        training.check_speculators_api,
        lambda case: case.will("train", "export", "evaluate"),
    ),
    Entry("vllm", vllm.check_vllm, _vllm),
    Entry("vllm_args", vllm.check_vllm_args, _vllm, ("model", "layers", "tensor_parallel"), slow=True),
    Entry("vllm_api", vllm.check_vllm_api, _vllm),
    Entry("vllm_files", vllm.check_vllm_files, _vllm),
    Entry("eagle3", architecture.check_eagle3, _vllm, ("model",)),
    Entry("gpus", gpus.check_gpus, _computes),
    Entry("memory", memory.check_memory, lambda case: case.needs_engine or case.train_cards),
    Entry("driver", kernels.check_driver, _on_gpus),
    Entry("kernels", kernels.check_kernels, _on_gpus),
    Entry("compiler", kernels.check_compiler, _on_gpus),
    Entry("environment", machine.check_environment, _computes),
    Entry(
        "all_reduce",
        all_reduce.check_all_reduce,
        collectives.groups,
        ("gpus", "driver", "kernels", "environment"),
        slow=True,
        on_cards=True,
    ),
    Entry("ports", machine.check_ports, _computes),
    Entry("handover", machine.check_handover, lambda case: case.extracts_here, ("model",)),
    Entry("servers", machine.check_servers, lambda case: case.will("extract") and case.settings.engine.urls),
    Entry("tokenizer", data.check_tokenizer, _prepares, ("model",)),
    Entry("data", data.check_data, _prepares),
    Entry(
        "answer_servers", answers.check_answer_servers, lambda case: case.answers_due, ("model", "tokenizer")
    ),
    Entry(
        "stored_answers",
        answers.check_stored_answers,
        lambda case: case.will("extract") and answers.refuted(case),
    ),
    Entry("window", window.check_window, _trains, ("model", "data", "draft")),
    Entry("plan", plan.check_plan, _fills_disk, ("model", "layers"), despite=_ESTIMATED),
    Entry("disk", disk.check_disk, _fills_disk, ("model", "layers"), despite=_ESTIMATED),
    Entry(
        "train_step",
        rehearsal.check_train_step,
        _trains,
        (
            "layers",
            "length",
            "draft",
            "gpus",
            "driver",
            "kernels",
            "compiler",
            "all_reduce",
            "tokenizer",
            "data",
            "disk",
        ),
        on_cards=True,
    ),
    Entry(
        "rehearsal",
        rehearsal.check_rehearsal,
        lambda case: case.extracts_here and case.settings.preflight.rehearse,
        (
            "model",
            "vllm",
            "vllm_args",
            "vllm_api",
            "eagle3",
            "gpus",
            "memory",
            "driver",
            "kernels",
            "compiler",
            "tokenizer",
            "all_reduce",
            "handover",
        ),
        on_cards=True,
    ),
]
