"""Every check, in the report's order. The ids are public: users waive checks by them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter

from eagle3pipe.preflight.checks import (
    all_reduce,
    data,
    disk,
    drafts,
    gpus,
    kernels,
    machine,
    model,
    plan,
    rehearsals,
    servers,
    vllm,
)
from eagle3pipe.preflight.context import PreflightContext
from eagle3pipe.preflight.findings import Finding
from eagle3pipe.stage_names import StageName

Condition = Callable[[PreflightContext], object]


@dataclass(frozen=True)
class Entry:
    id: str
    run: Callable[[PreflightContext], Finding | Iterable[Finding]]
    needed: Condition
    after: tuple[str, ...] = ()  # earlier checks, whose failure makes this one pointless
    despite: tuple[str, ...] = ()  # earlier checks; after their failure it tries, and skips if it cannot
    slow: bool = False  # it mostly waits for child processes, so later checks go on meanwhile
    on_gpus: bool = False  # it may use the GPUs, so not while the user's server answers on them


def _will(*stages: StageName) -> Condition:
    return lambda context: context.will(*stages)


_needs_engine = attrgetter("needs_engine")
_needs_vllm = attrgetter("needs_vllm")


def _runs_embedded(context: PreflightContext) -> bool:
    return context.extracts_here and context.settings.engine.backend == "transformers"


def _computes(context: PreflightContext) -> bool:
    return context.needs_engine or context.will("train")


def _uses_gpus(context: PreflightContext) -> bool:
    return bool(context.engine_gpus or context.train_gpus) or context.vllm_on_gpus


_MODEL = ("model",)
_LAYERS = ("model", "layers")
_ESTIMATED = ("tokenizer", "data", "draft", "weights")  # the plan makes a rough estimate without them
_WORKING_GPUS = ("gpus", "driver", "kernels", "compiler", "all_reduce")
_WORKING_VLLM = ("vllm", "vllm_args", "vllm_api", "eagle3")

CATALOGUE = [
    Entry("model", model.check_model, lambda context: True),
    Entry("weights", model.check_weights, lambda context: context.will("fetch") or context.needs_engine),
    Entry("tensors", model.check_tensors, _will("fetch"), after=_MODEL),
    Entry("head", model.check_head, _will("fetch", "extract", "train"), after=("model", "tensors")),
    Entry("embedded", model.check_embedded, _runs_embedded, after=("model", "head"), on_gpus=True),
    Entry("layers", model.check_layers, _will("extract"), after=_MODEL),
    Entry("length", model.check_length, _will("extract"), after=_MODEL),
    Entry("tensor_parallel", model.check_tensor_parallel, _needs_engine, after=_MODEL),
    Entry("kv_cache", vllm.check_kv_cache, _needs_engine),
    Entry("draft", drafts.check_draft, _will("train"), after=_MODEL),
    Entry("measured_drafts", drafts.check_measured_drafts, drafts.unread_drafts, after=_MODEL),
    Entry(
        "draft_layers",
        drafts.check_draft_layers,
        drafts.named_drafts,
        after=("model", "draft", "measured_drafts"),
    ),
    Entry("speculators_api", drafts.check_speculators_api, _will("train", "export", "evaluate")),
    Entry("vllm", vllm.check_vllm, _needs_vllm),
    Entry("vllm_args", vllm.check_vllm_args, _needs_vllm, after=(*_LAYERS, "tensor_parallel"), slow=True),
    Entry("vllm_api", vllm.check_vllm_api, _needs_vllm),
    Entry("vllm_files", vllm.check_vllm_files, _needs_vllm),
    Entry("eagle3", vllm.check_eagle3, _needs_vllm, _MODEL, despite=("vllm_args",), slow=True, on_gpus=True),
    Entry("gpus", gpus.check_gpus, _computes),
    Entry("memory", gpus.check_memory, lambda context: context.needs_engine or context.train_gpus),
    Entry("driver", kernels.check_driver, _uses_gpus),
    Entry("kernels", kernels.check_kernels, _uses_gpus),
    Entry("compiler", kernels.check_compiler, _uses_gpus),
    Entry("environment", machine.check_environment, _computes),
    Entry(
        "all_reduce",
        all_reduce.check_all_reduce,
        all_reduce.rank_groups,
        after=("gpus", "driver", "kernels", "environment"),
        slow=True,
        on_gpus=True,
    ),
    Entry("ports", machine.check_ports, _computes),
    Entry("handover", machine.check_handover, attrgetter("extracts_here"), after=_MODEL),
    Entry(
        "servers",
        servers.check_servers,
        lambda context: context.will("extract") and not context.extracts_here,
    ),
    Entry("tokenizer", data.check_tokenizer, _will("prepare"), after=_MODEL),
    Entry("data", data.check_data, _will("prepare")),
    Entry("answer_servers", servers.check_answer_servers, attrgetter("answers_due"), ("model", "tokenizer")),
    Entry("stored_answers", servers.check_stored_answers, servers.refuted_answers),
    Entry("window", drafts.check_window, _will("train"), after=("model", "data", "draft")),
    Entry("plan", plan.check_plan, _will("extract", "train"), after=_LAYERS, despite=_ESTIMATED),
    Entry("disk", disk.check_disk, _will("extract", "train"), after=_LAYERS, despite=_ESTIMATED),
    Entry(
        "train_step",
        rehearsals.check_train_step,
        _will("train"),
        after=("layers", "length", "draft", *_WORKING_GPUS, "tokenizer", "data", "disk"),
        on_gpus=True,
    ),
    Entry(
        "rehearsal",
        rehearsals.check_rehearsal,
        lambda context: context.extracts_here and context.settings.preflight.rehearse,
        after=("model", *_WORKING_VLLM, *_WORKING_GPUS, "memory", "tokenizer", "handover"),
        on_gpus=True,
    ),
]
