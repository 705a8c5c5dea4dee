"""Runs drafts in SGLang's own classes on a CPU, where its server does not start. It imports nothing of ours.

Each argument is a folder with `case.pt`, and gets a `result.pt`. SGLang parses the launch command, reads the
config, builds the draft, loads its weights and computes everything but the attention kernel.
"""

import copy
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from safetensors.torch import load_file
from torch import nn
from transformers.utils import is_torchvision_available

MODULES = {
    "LlamaForCausalLMEagle3": "llama_eagle3",
    "Eagle3DeepseekV2ForCausalLM": "kimi_k25_eagle3",
    "LlamaForCausalLM": "llama",
    "DeepseekV3ForCausalLM": "deepseek_v2",
}


class Unused(MetaPathFinder, Loader):
    """Large packages that SGLang imports, and that no draft calls."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("torchvision", "vllm"):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


class Attention:
    """In place of the kernel and its cache."""

    def __init__(self, layer):
        self.layer, self.keys, self.values = layer, [], []

    def __call__(self, query, key, value, batch, q_rope=None, k_rope=None, **_):
        layer, rows = self.layer, len(query)
        if q_rope is not None:
            query, key = torch.cat([query, q_rope], -1), torch.cat([key, k_rope], -1)
        self.keys.append(key.reshape(rows, layer.tp_k_head_num, -1))
        self.values.append(value.reshape(rows, layer.tp_v_head_num, -1))
        parts = query.reshape(rows, layer.tp_q_head_num, -1), torch.cat(self.keys), torch.cat(self.values)
        tokens, window = torch.arange(len(parts[1])), layer.sliding_window_size
        behind = tokens[-rows:, None] - tokens
        mixed = nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in parts),
            attn_mask=(behind >= 0) & (behind < (window if window > 0 else len(tokens))),
            scale=layer.scaling,
            enable_gqa=True,
        )
        return mixed.transpose(0, 1).flatten(1)


def class_of(config):
    name = config.hf_config.architectures[0]
    return getattr(import_module(f"sglang.srt.models.{MODULES[name]}"), name)


def start(arguments, folder):
    from sglang.srt.distributed.parallel_state import init_distributed_environment, initialize_model_parallel
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import prepare_server_args

    server = prepare_server_args([*arguments, "--device", "cpu"])
    publish(server, role="scheduler", ranks=SpawnRanks(world_rank=0))
    if not torch.distributed.is_initialized():
        init_distributed_environment(1, 0, f"file://{folder / 'rendezvous'}", 0, "gloo")
        initialize_model_parallel()
    return server


def captured_layers(target, draft):
    """What the target's class makes of the draft's ids, without building the target."""
    model = SimpleNamespace(pp_group=SimpleNamespace(is_last_rank=True), model=SimpleNamespace())
    ids = draft.hf_config.eagle_config["eagle_aux_hidden_state_layer_ids"]
    class_of(target).set_eagle3_layers_to_capture(model, ids)
    return model.model.layers_to_capture


def load(config, case):
    """Also the parameters that no tensor filled, and the tensors that changed nothing."""
    stored = {
        name: tensor
        for path in Path(config.model_path).glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }

    def loaded(tensors):
        model = class_of(config)(copy.deepcopy(config.hf_config)).requires_grad_(False)
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
        model.load_weights(tensors.items())
        return model

    def unfilled(model):
        return sum(int(each.isnan().sum()) for each in model.parameters()) + (model.hot_token_id is None)

    model = loaded(stored)
    dropped = [
        name
        for name in stored
        if unfilled(loaded({other: stored[other] for other in stored if other != name})) == unfilled(model)
    ]
    embedding, head = (nn.Parameter(case[name], requires_grad=False) for name in ("embedding", "head"))
    with patch("torch.cuda.synchronize"):  # as its worker does
        if model.load_lm_head_from_target:
            model.set_embed_and_head(embedding, head)
        else:
            model.set_embed(embedding)
    return model, [name for name, each in model.named_parameters() if each.isnan().any()], dropped


def logits_of(model, case):
    """[len(after), count, the draft's vocabulary]: a prefill up to each place, then single tokens."""
    from sglang.srt.layers.radix_attention import RadixAttention
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

    layers, outputs = [each for each in model.modules() if isinstance(each, RadixAttention)], []
    for after in case["after"].tolist():
        for layer in layers:
            layer.forward = Attention(layer)
        hidden, positions = case["states"][:after], torch.arange(after)
        for _ in range(case["count"]):
            tokens, states = case["input_ids"][positions + 1], SimpleNamespace(hidden_states=hidden)
            batch = ForwardBatch(ForwardMode.DECODE, 1, tokens, None, None, None, 0, spec_info=states)
            output, (hidden,) = model.model(tokens, positions, batch)
            outputs.append(model.lm_head.weight[: model.config.draft_vocab_size] @ output[-1])
            hidden, positions = hidden[-1:], positions[-1:] + 1
    return torch.stack(outputs).unflatten(0, (-1, case["count"]))


def run(folder):
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    case = torch.load(folder / "case.pt")
    server = start(case["arguments"], folder)
    target = ModelConfig.from_server_args(server)
    draft = ModelConfig.from_server_args(
        server,
        model_path=server.speculative_draft_model_path,
        is_draft_model=True,
        context_length=target.context_len,
    )
    model, missing, dropped = load(draft, case)
    backend = SimpleNamespace(prefill_attention_backend_str="triton", decode_attention_backend_str="triton")
    with forward_context(ForwardContext(attn_backend=backend)):
        logits = logits_of(model, case)
    result = {
        "missing": missing,
        "dropped": dropped,
        "logits": logits,
        "token_ids": model.hot_token_id,
        "layers": captured_layers(target, draft),
    }
    torch.save(result, folder / "result.pt")


if __name__ == "__main__":
    is_torchvision_available()  # transformers keeps this answer, and so leaves the stand-in alone
    sys.meta_path.append(Unused())
    from sglang.srt.layers.rotary_embedding import factory, rope_variant

    # Its CPU's RoPE for latent attention is another function than a GPU's, and knows only YaRN.
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
    rope_variant.get_device = lambda: "cpu"
    for argument in sys.argv[1:]:
        run(Path(argument))
