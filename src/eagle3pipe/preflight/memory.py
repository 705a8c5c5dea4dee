"""Whether the target fits the memory of its devices, and how much room that leaves for the cache."""

import psutil

from eagle3pipe.engine.vllm_args import read_number
from eagle3pipe.preflight.case import PreflightContext
from eagle3pipe.preflight.check import CannotRun, Finding, some, worst
from eagle3pipe.preflight.model_size import likely_weight_bytes, weight_bytes
from eagle3pipe.preflight.taken_cards import vllm_share, waits_for_cards, with_less_free
from eagle3pipe.states import Layout
from eagle3pipe.system.units import counted, show_bytes
from eagle3pipe.target.facts import Target

# For activations, CUDA graphs and communication buffers. The share fits reports of Kimi-K2.5 on SM120.
_LEAST_WORKING_MEMORY, _WORKING_SHARE = 3e9, 0.05


def _rank_bytes(target: Target, weights: int, width: int) -> float:
    """The weights on one of `width` GPUs. Each has all of the routers and of MLA's first projections."""
    config = target.text_config
    latent = ("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim") if target.uses_mla else ()
    rows = target.num_layers * sum(config.get(key) or 0 for key in latent)
    rows += (target.num_layers - target.dense_layers) * target.experts
    whole = min(2 * rows * target.hidden_size, weights)
    return whole + (weights - whole) / width


def _cache_bytes_per_token(target: Target, width: int, captured: Layout | None) -> int:
    """On each GPU: the attention cache in bfloat16, and the captured states, which every rank keeps too."""
    config = target.text_config
    if target.uses_mla:
        values = config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0)
    else:
        head = config.get("head_dim") or target.hidden_size // target.num_heads
        values = 2 * head * max((config.get("num_key_value_heads") or target.num_heads) // width, 1)
    return int(2 * values * target.num_layers + (captured.bytes_per_token if captured else 0))


def cache_tokens(case: PreflightContext, states: bool) -> float | None:
    """The tokens that our vLLM's cache holds, with their captured states or without. None if unknown."""
    memories = [card.memory or 0 for card in case.engine_cards]
    if not (case.needs_vllm and memories and all(memories)):
        return None
    width, memory = case.settings.engine.tensor_parallel_size, min(memories)
    room = vllm_share(case) * memory
    left = max(room - _held(case, likely_weight_bytes(case.target)) - _working(memory), 0)
    cache = read_number(case.option("--kv-cache-memory-bytes"), 0) or left
    return cache / _cache_bytes_per_token(case.target, width, case.captured if states else None)


def _held(case: PreflightContext, weights: int) -> float:
    """The bytes of the weights that each GPU holds."""
    stages = read_number(case.option("--pipeline-parallel-size"), 1)
    offloaded = read_number(case.option("--cpu-offload-gb"), 0) * 2**30
    return max(
        _rank_bytes(case.target, weights, case.settings.engine.tensor_parallel_size) / stages - offloaded, 0
    )


def _working(memory: float) -> float:
    return max(_LEAST_WORKING_MEMORY, _WORKING_SHARE * memory)


def check_memory(case: PreflightContext) -> Finding:
    problems = []
    for card in [] if waits_for_cards(case) else with_less_free(case, case.train_cards):
        message = f"Other processes leave {show_bytes(card.free or 0)} of GPU {card.index} to training."
        problems.append(Finding("warn", message, "End them, or choose other cards with train.devices."))
    if case.attached:
        return worst(problems, "The resident engine already holds the model.")
    if not case.needs_engine:
        return worst(problems, "No other process crowds the GPUs that training uses.")
    if (weights := weight_bytes(case.target)) is None:
        raise CannotRun("It needs the weight files' exact size; see `weights`.")
    if case.needs_vllm and not case.vllm_on_cpu:
        finding = _vllm_memory(case, weights)
    else:
        finding = _one_device_memory(case, weights)
    return worst([*problems, finding])


def _one_device_memory(case: PreflightContext, weights: int) -> Finding:
    if case.engine_cards:
        card = case.engine_cards[0]
        will_be_free = case.holders([card]) or waits_for_cards(case)
        where, room = f"GPU {card.index}", card.memory if will_be_free else card.free
    else:
        where, room = "the host's memory", psutil.virtual_memory().total
    if room is None:
        raise CannotRun("nvidia-smi does not report this GPU's memory.")
    message = f"The weights take {show_bytes(weights)} of the {show_bytes(room)} available in {where}."
    if weights > room:
        return Finding("fail", message, "Use engine.backend=vllm on enough GPUs, or a smaller model.")
    return Finding("pass", message)


def _vllm_memory(case: PreflightContext, weights: int) -> Finding:
    cards, width = case.engine_cards, case.settings.engine.tensor_parallel_size
    if len(cards) < case.engine_width:
        raise CannotRun("It needs the engine's GPUs; see `gpus`.")
    if any(card.memory is None or card.free is None for card in cards):
        raise CannotRun("nvidia-smi does not report these GPUs' memory.")
    share = vllm_share(case)
    longest = case.settings.data.max_length
    length = int(read_number(case.option("--max-model-len"), longest))
    held = _held(case, weights)
    per_token = _cache_bytes_per_token(case.target, width, case.captured)
    memory = min(card.memory or 0 for card in cards)
    room, working = share * memory, _working(memory)
    cache = read_number(case.option("--kv-cache-memory-bytes"), 0)
    spare = memory - held - cache if cache else room - held - length * per_token
    message = (
        f"On each GPU, vLLM may use {show_bytes(room)}: {show_bytes(held)} for weights, and "
        f"{show_bytes(length * per_token)} for the attention cache and states of {length:,} tokens."
    )
    problems = []
    if 0 < cache < length * per_token:
        verdict = f" --kv-cache-memory-bytes gives that cache only {show_bytes(cache)}."
        problems.append(Finding("fail", message + verdict, "Raise it, or remove it."))
    if spare < working:
        verdict = f" That is {show_bytes(-spare)} too much." if spare < 0 else " Little is left to work with."
        fix = "Use more GPUs, lower data.max_length, or raise --gpu-memory-utilization."
        problems.append(Finding("fail" if spare < 0 else "warn", message + verdict, fix))
    if (busy := with_less_free(case, cards, share)) and not waits_for_cards(case):
        listed = some([f"GPU {card.index} has {show_bytes(card.free or 0)}" for card in busy], 8)
        fix = (
            "End the processes that nvidia-smi lists (a killed server leaves workers), or set engine.devices."
        )
        problems.append(
            Finding("fail", f"vLLM needs {show_bytes(room)} free on each GPU, and {listed}.", fix)
        )
    fitting = cache_tokens(case, states=True) or 0
    sequences, flying = int(fitting // longest), case.settings.engine.concurrency
    message += (
        f" The cache holds about {fitting:,.0f} tokens, or {counted(sequences, 'sequence')} of {longest:,}."
    )
    if flying and sequences < flying:
        message += f" Of engine.concurrency={flying} requests of that length, the others would wait."
    return worst(problems, message)
