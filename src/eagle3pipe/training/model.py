"""speculators' EAGLE-3 model, built from the run folder alone: its own loaders want the whole target."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import Tensor
from transformers import LlamaConfig

from eagle3pipe.files import read_json, write_json
from eagle3pipe.target.facts import Target
from eagle3pipe.training.shape import Shape, tensor_shapes
from eagle3pipe.training.vocabulary import vocabulary_maps

HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"
# In a checkpoint: a warm start's head where it is not trained, and so not among the weights.
FROZEN_HEAD_FILE = "head.safetensors"


@dataclass(frozen=True)
class Blueprint:
    """What is fixed before the first step. Every checkpoint carries it."""

    shape: Shape
    layer_ids: list[int]  # the three that feed the draft, from the shards' metadata
    token_ids: list[int]  # the target's id for each row of the head, rising

    def save(self, checkpoint: Path) -> None:
        write_json(checkpoint / "draft.json", asdict(self))

    @staticmethod
    def load(checkpoint: Path) -> "Blueprint":
        content = read_json(checkpoint / "draft.json")
        return Blueprint(Shape(**content["shape"]), content["layer_ids"], content["token_ids"])


def config_of(shape: Shape, target: Target, layer_ids: list[int]) -> Eagle3SpeculatorConfig:
    layer = LlamaConfig(
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=shape.mlp_size,
        num_hidden_layers=1,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        max_position_embeddings=target.max_positions,
        rms_norm_eps=shape.norm_eps,
        rope_parameters=dict(shape.rope),
        tie_word_embeddings=False,
        attn_implementation="sdpa",
    )
    return Eagle3SpeculatorConfig(
        architectures=["Eagle3DraftModel"],
        transformer_layer_config=layer,
        draft_vocab_size=shape.vocab_size,
        eagle_aux_hidden_state_layer_ids=layer_ids[:3],
        fc_norm=shape.input_norm == "per_layer",
        norm_before_fc=shape.input_norm == "joint",
        norm_before_residual=shape.norm_before_residual,
        norm_output=shape.norm_output,
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=target.path, architectures=[target.architecture]),
        ),
    )


@dataclass(frozen=True)
class TargetTensors:
    embedding: Tensor  # [V, H]
    head: Tensor  # [V, H]
    norm: Tensor  # [H]

    @staticmethod
    def load(target: Target) -> "TargetTensors":
        tensors = load_file(target.tensors)
        return TargetTensors(tensors["embed_tokens"], tensors["lm_head"], tensors["norm"])

    def head_rows(self, token_ids: list[int]) -> Tensor:
        return self.head if len(token_ids) == len(self.head) else self.head[token_ids]


def first_weights(shape: Shape, frozen: TargetTensors, seed: int) -> dict[str, Tensor]:
    """All but the head, which starts as the target's.

    Matrices scale with their input's width: at Kimi's, the usual fixed 0.02 saturates the attention.
    The final norm starts at half the target's, since a draft that knows nothing should not be confident.
    """
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, size in tensor_shapes(shape, len(frozen.norm)).items():
        if len(size) == 1:
            weights[name] = torch.ones(size)
        elif name != HEAD:
            weights[name] = torch.empty(size).normal_(std=0.5 * size[1] ** -0.5, generator=generator)
    weights["norm.weight"] = frozen.norm.float() / 2
    return weights


def build_model(
    blueprint: Blueprint,
    target: Target,
    frozen: TargetTensors,
    weights: Mapping[str, Tensor],
    train_head: bool,
) -> Eagle3DraftModel:
    """On the CPU, with the trained tensors in float32. `weights` without a head get the target's."""
    head = frozen.head_rows(blueprint.token_ids)
    tensors = {HEAD: head, **weights}
    trained = {name for name in tensors if train_head or name != HEAD}
    tensors |= {name: tensors[name].to(torch.float32, copy=True) for name in trained}
    tensors |= vocabulary_maps(blueprint.token_ids, target.vocab_size)
    tensors[EMBEDDING] = frozen.embedding
    tensors |= {"verifier_lm_head.weight": head, "verifier_norm.weight": frozen.norm}
    model = _assemble(config_of(blueprint.shape, target, blueprint.layer_ids), tensors)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained)
    return model


def checkpoint_weights(checkpoint: Path) -> dict[str, Tensor]:
    frozen = checkpoint / FROZEN_HEAD_FILE
    return load_file(checkpoint / "weights.safetensors") | (load_file(frozen) if frozen.exists() else {})


def load_draft(folder: Path) -> Eagle3DraftModel:
    """An exported draft, from its own files only. It can propose tokens, but has no loss."""
    config = Eagle3SpeculatorConfig.from_dict(json.loads((folder / "config.json").read_text()))
    config.transformer_layer_config._attn_implementation = "sdpa"
    return _assemble(config, load_file(folder / "model.safetensors")).requires_grad_(False).eval()


def _assemble(config: Eagle3SpeculatorConfig, tensors: Mapping[str, Tensor]) -> Eagle3DraftModel:
    """Allocates nothing: at Kimi's size the constructor would fill 16 GB only to have it replaced."""
    with torch.device("meta"):
        model = Eagle3DraftModel(config)
    if "verifier_norm.weight" not in tensors:
        del model.verifier_lm_head, model.verifier_norm
    model.load_state_dict(tensors, assign=True)
    model.rotary_emb = type(model.rotary_emb)(model.rotary_emb.config)
    return model
