"""The model's loop: every step decodes all running requests and admits waiting ones."""

import math
import queue
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

from eagle3pipe.engine.embedded.attention import PackedAttention
from eagle3pipe.target.miniature import decoder_of

_PREFILL_TOKENS = 2048  # in one step, unless a single prompt is longer
_CPU_CACHE_BYTES = 2 * 2**30


@dataclass
class Generation:
    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    candidates: int = 0  # for each token, whose log-probabilities are wanted
    answer: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)  # pieces of [T, 4, H]
    abandoned: bool = False
    done: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self.random = torch.Generator().manual_seed(self.seed)

    @property
    def stopped(self) -> bool:
        return self.answer[-1] in self.stop_token_ids


def load_model(folder: str, trust_remote_code: bool = False) -> Any:
    on_gpu = torch.cuda.is_available()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and every step has another
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.bfloat16 if on_gpu else torch.float32,
        attn_implementation="eager",
        trust_remote_code=trust_remote_code,
        use_safetensors=True,
    )
    return model.to("cuda" if on_gpu else "cpu").eval()


class Batcher:
    """Runs the generations that are put into its `inbox`, and sets `done` on each that has ended."""

    def __init__(self, model: Any, layer_ids: list[int]) -> None:
        self.device: torch.device = model.device
        self._model = model
        self._attention = PackedAttention()
        AttentionInterface.register(f"packed{id(self)}", self._attention)
        model.config._attn_implementation = f"packed{id(self)}"
        self.config = model.config.get_text_config()
        decoder = decoder_of(model)
        self._captured: list[Tensor] = []
        for layer_id in layer_ids:  # id i is the input of layer i, and the last the input of the final norm
            [*decoder.layers, decoder.norm][layer_id].register_forward_pre_hook(self._capture)
        on_gpu = self.device.type == "cuda"
        self._cache_bytes = torch.cuda.mem_get_info()[0] // 2 if on_gpu else _CPU_CACHE_BYTES
        self.inbox: queue.SimpleQueue[Generation] = queue.SimpleQueue()
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []  # by cache slot
        self.generated = 0  # tokens, of all requests so far
        self.inbox.put(Generation([0], 1))
        self.step()  # shows what a token takes in the cache

    def _capture(self, _module: Any, args: tuple[Tensor, ...]) -> None:
        self._captured.append(args[0][0].to(torch.bfloat16, copy=True))

    @torch.inference_mode()
    def step(self) -> None:
        """One forward. Waits while there is nothing to do."""
        while not self.inbox.empty() or not (self._waiting or self._running):
            self._waiting.append(self.inbox.get())
        decoding = list(self._running)
        admitted = self._admit()
        if not decoding and not admitted:
            return
        tokens = [each.answer[-1] for each in decoding]
        positions = [len(each.prompt) + len(each.answer) - 1 for each in decoding]
        prompts: list[tuple[int, int | None]] = []
        for each in admitted:
            slot = None
            if each.max_tokens > 1:
                slot = len(self._running)
                self._running.append(each)
            prompts.append((len(each.prompt), slot))
            tokens += each.prompt
            positions += range(len(each.prompt))
        lengths = [1] * len(decoding) + [length for length, _ in prompts]
        ids = torch.tensor([tokens], device=self.device)
        at = torch.tensor([positions], device=self.device)
        self._attention.plan(at[0, : len(decoding)], prompts, _cache_size(self._running))
        self._captured.clear()
        ends = torch.tensor(lengths, device=self.device).cumsum(0) - 1
        logits = self._model(input_ids=ids, position_ids=at, use_cache=False, logits_to_keep=ends).logits[0]
        states = torch.stack(self._captured, dim=1).cpu().split(lengths)
        best = logits.argmax(-1).tolist()
        self.generated += len(best)
        for row, each in enumerate(decoding + admitted):
            each.states.append(states[row])
            each.answer.append(_sample(logits[row], each) if each.temperature else best[row])
            if each.candidates:
                values, candidates = logits[row].float().log_softmax(-1).topk(each.candidates)
                each.logprobs.append(dict(zip(candidates.tolist(), values.tolist(), strict=True)))
            if each.stopped or each.abandoned or len(each.answer) == each.max_tokens:
                each.done.set()
        self._free_slots()

    def _admit(self) -> list[Generation]:
        admitted: list[Generation] = []
        cached = list(self._running)
        tokens = 0
        while self._waiting:
            each = self._waiting[0]
            if each.abandoned:
                self._waiting.popleft()
                continue
            tokens += len(each.prompt)
            slots, length = _cache_size([*cached, each])
            if admitted and tokens > _PREFILL_TOKENS:
                break
            if each.max_tokens > 1:
                if cached and slots * length * self._attention.bytes_per_token > self._cache_bytes:
                    break
                cached.append(each)
            admitted.append(self._waiting.popleft())
        return admitted

    def _free_slots(self) -> None:
        for slot in reversed(range(len(self._running))):
            if self._running[slot].done.is_set():
                last = self._running.pop()
                if slot < len(self._running):
                    self._attention.move(len(self._running), slot, len(last.prompt) + len(last.answer) - 1)
                    self._running[slot] = last


def _cache_size(generations: list[Generation]) -> tuple[int, int]:
    """Slots and length, rounded up so that the cache is seldom made anew."""
    length = max((len(each.prompt) + each.max_tokens for each in generations), default=0)
    return math.ceil(len(generations) / 8) * 8, math.ceil(length / 64) * 64


def _sample(logits: Tensor, generation: Generation) -> int:
    chances, order = (logits.float().cpu() / generation.temperature).softmax(-1).sort(descending=True)
    chances[chances.cumsum(0) - chances >= generation.top_p] = 0
    return int(order[torch.multinomial(chances, 1, generator=generation.random)])
