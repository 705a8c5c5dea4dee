"""The weights of speculators' draft model, laid out for the step."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eagle3pipe.errors import Refusal
from eagle3pipe.training.step.matrix import Matrix

LAYER = "layers.0"
ATTENTION = f"{LAYER}.self_attn"


@dataclass(frozen=True)
class Parameter:
    """One trained tensor of speculators' model, as views of the tensors that the step uses."""

    value: Tensor
    grad: Tensor


def check_supported(model: Any) -> None:
    """The step would silently compute something else for any other layer."""
    layer = model.config.transformer_layer_config
    unsupported = {
        f"{layer.num_hidden_layers} layers": layer.num_hidden_layers != 1,
        f"a {layer.model_type} layer": layer.model_type != "llama",
        f"the activation {layer.hidden_act}": layer.hidden_act != "silu",
        "biases": any(name.endswith(".bias") for name, _ in model.named_parameters()),
        "a sliding window": model.uses_sliding_window_attn,
        "attention dropout": layer.attention_dropout,
        "partial RoPE": 2 * len(model.rotary_emb.inv_freq) != layer.head_dim,
    }
    if found := [what for what, present in unsupported.items() if present]:
        raise Refusal(
            f"The draft has {' and '.join(found)}, but only one plain Llama layer can be trained. "
            "Unset train.init_from, or name a draft of that kind."
        )


class Weights:
    """Matrices in `dtype`, norms in float32. The optimizer fills in the values of `trained`.

    Matrices with the same input are stacked. The attention's are cut into the half that reads the token's
    embedding and the half that reads the state. `kind` is for those that read the draft's own activations.
    """

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype, kind: type[Matrix]) -> None:
        check_supported(model)
        self.device, self.dtype = device, dtype
        self.config, self.layer = model.config, model.config.transformer_layer_config
        self.trained: dict[str, Parameter] = {}
        self._vectors: list[Tensor] = []

        def stack(modules: list[str], dtype: torch.dtype = dtype) -> tuple[Tensor, Tensor]:
            shapes = [model.get_submodule(module).weight.shape for module in modules]
            sizes = [shape[0] for shape in shapes]
            value = torch.empty(sum(sizes), *shapes[0][1:], device=device, dtype=dtype)
            grad = torch.zeros_like(value, dtype=torch.float32)
            for module, *views in zip(modules, value.split(sizes), grad.split(sizes), strict=True):
                self.trained[f"{module}.weight"] = Parameter(*views)
            return value, grad

        def halves(modules: list[str]) -> tuple[Matrix, Matrix]:
            values, grads = (tensor.chunk(2, 1) for tensor in stack(modules))
            return Matrix(values[0], grads[0]), kind(values[1], grads[1])

        def vector(*modules: str) -> Tensor:
            value, grad = stack(list(modules), torch.float32)
            leaf = value.detach().requires_grad_()
            leaf.grad = grad
            self._vectors.append(grad)
            return leaf

        def frozen(module: Any, dtype: torch.dtype = dtype) -> Tensor:
            return module.weight.detach().to(device, dtype)

        self.fc = Matrix(*stack(["fc"]))
        self.q_of_token, self.q_of_state = halves([f"{ATTENTION}.q_proj"])
        self.kv_of_token, self.kv_of_state = halves([f"{ATTENTION}.k_proj", f"{ATTENTION}.v_proj"])
        self.out = kind(*stack([f"{ATTENTION}.o_proj"]))
        self.gate_up = kind(*stack([f"{LAYER}.mlp.gate_proj", f"{LAYER}.mlp.up_proj"]))
        self.down = kind(*stack([f"{LAYER}.mlp.down_proj"]))

        self.token_norm = vector(f"{LAYER}.input_layernorm")
        self.state_norm = vector(f"{LAYER}.hidden_norm")
        self.mlp_norm = vector(f"{LAYER}.post_attention_layernorm")
        self.final_norm = vector("norm")
        self.input_norm = None
        if self.config.norm_before_fc:
            self.input_norm = vector("input_norm")
        elif self.config.fc_norm:
            self.input_norm = vector(*(f"fc_norm.{i}" for i in range(len(model.fc_norm))))

        self.rotary = copy.deepcopy(model.rotary_emb).to(device)
        self.embedding = frozen(model.embed_tokens)
        self.target_norm = frozen(model.verifier_norm, torch.float32)
        self.target_head = frozen(model.verifier_lm_head)
        if model.lm_head.weight.requires_grad:
            self.head = kind(*stack(["lm_head"]))
        else:
            head = frozen(model.lm_head)
            self.head = kind(self.target_head if torch.equal(head, self.target_head) else head, None)
        self._matrices = [member for member in vars(self).values() if isinstance(member, Matrix)]

    def begin_step(self) -> None:
        for matrix in self._matrices:
            matrix.begin_step()
        for grad in self._vectors:
            grad.zero_()

    def end_step(self) -> None:
        for matrix in self._matrices:
            matrix.end_step()
