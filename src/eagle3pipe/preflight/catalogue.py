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
class CheckDefinition:
    id: str
    run: Callable[[PreflightContext], Finding | Iterable[Finding]]
    needed: Condition
    after: tuple[str, ...] = ()  # earlier checks, whose failure makes this one pointless
    even_if_failed: tuple[
        str, ...
    ] = ()  # earlier checks; after their failure it tries, and skips if it cannot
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
    CheckDefinition("model", model.check_model, lambda context: True),
    CheckDefinition(
        "weights", model.check_weights, lambda context: context.will("fetch") or context.needs_engine
    ),
    CheckDefinition("tensors", model.check_tensors, _will("fetch"), after=_MODEL),
    CheckDefinition("head", model.check_head, _will("fetch", "extract", "train"), after=("model", "tensors")),
    CheckDefinition("embedded", model.check_embedded, _runs_embedded, after=("model", "head"), on_gpus=True),
    CheckDefinition("layers", model.check_layers, _will("extract"), after=_MODEL),
    CheckDefinition("length", model.check_length, _will("extract"), after=_MODEL),
    CheckDefinition("tensor_parallel", model.check_tensor_parallel, _needs_engine, after=_MODEL),
    CheckDefinition("kv_cache", vllm.check_kv_cache, _needs_engine),
    CheckDefinition("draft", drafts.check_draft, _will("train"), after=_MODEL),
    CheckDefinition("measured_drafts", drafts.check_measured_drafts, drafts.unread_drafts, after=_MODEL),
    CheckDefinition(
        "draft_layers",
        drafts.check_draft_layers,
        drafts.named_drafts,
        after=("model", "draft", "measured_drafts"),
    ),
    CheckDefinition("speculators_api", drafts.check_speculators_api, _will("train", "export", "evaluate")),
    CheckDefinition("vllm", vllm.check_vllm, _needs_vllm),
    CheckDefinition(
        "vllm_args", vllm.check_vllm_args, _needs_vllm, after=(*_LAYERS, "tensor_parallel"), slow=True
    ),
    CheckDefinition("vllm_api", vllm.check_vllm_api, _needs_vllm),
    CheckDefinition("vllm_files", vllm.check_vllm_files, _needs_vllm),
    CheckDefinition(
        "eagle3",
        vllm.check_eagle3,
        _needs_vllm,
        _MODEL,
        even_if_failed=("vllm_args",),
        slow=True,
        on_gpus=True,
    ),
    CheckDefinition("gpus", gpus.check_gpus, _computes),
    CheckDefinition("memory", gpus.check_memory, lambda context: context.needs_engine or context.train_gpus),
    CheckDefinition("driver", kernels.check_driver, _uses_gpus),
    CheckDefinition("kernels", kernels.check_kernels, _uses_gpus),
    CheckDefinition("compiler", kernels.check_compiler, _uses_gpus),
    CheckDefinition("environment", machine.check_environment, _computes),
    CheckDefinition(
        "all_reduce",
        all_reduce.check_all_reduce,
        all_reduce.rank_groups,
        after=("gpus", "driver", "kernels", "environment"),
        slow=True,
        on_gpus=True,
    ),
    CheckDefinition("ports", machine.check_ports, _computes),
    CheckDefinition("handover", machine.check_handover, attrgetter("extracts_here"), after=_MODEL),
    CheckDefinition(
        "servers",
        servers.check_servers,
        lambda context: context.will("extract") and not context.extracts_here,
    ),
    CheckDefinition("tokenizer", data.check_tokenizer, _will("prepare"), after=_MODEL),
    CheckDefinition("data", data.check_data, _will("prepare")),
    CheckDefinition(
        "answer_servers", servers.check_answer_servers, attrgetter("answers_due"), ("model", "tokenizer")
    ),
    CheckDefinition("stored_answers", servers.check_stored_answers, servers.refuted_answers),
    CheckDefinition("window", drafts.check_window, _will("train"), after=("model", "data", "draft")),
    CheckDefinition(
        "plan", plan.check_plan, _will("extract", "train"), after=_LAYERS, even_if_failed=_ESTIMATED
    ),
    CheckDefinition(
        "disk", disk.check_disk, _will("extract", "train"), after=_LAYERS, even_if_failed=_ESTIMATED
    ),
    CheckDefinition(
        "train_step",
        rehearsals.check_train_step,
        _will("train"),
        after=("layers", "length", "draft", *_WORKING_GPUS, "tokenizer", "data", "disk"),
        on_gpus=True,
    ),
    CheckDefinition(
        "rehearsal",
        rehearsals.check_rehearsal,
        lambda context: context.extracts_here and context.settings.preflight.rehearse,
        after=("model", *_WORKING_VLLM, *_WORKING_GPUS, "memory", "tokenizer", "handover"),
        on_gpus=True,
    ),
]
