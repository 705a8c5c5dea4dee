"""speculators' EAGLE-3 model, built from the run folder alone: its own loaders want the whole target."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from torch import Tensor
from transformers import LlamaConfig, Qwen3Config

from eagle3pipe.drafts.llama.formats import window_keys
from eagle3pipe.drafts.llama.shape import LlamaShape
from eagle3pipe.target.facts import Target


def config_of(shape: LlamaShape, target: Target, layer_ids: list[int]) -> Eagle3SpeculatorConfig:
    layer = (Qwen3Config if shape.qk_norm else LlamaConfig)(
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
        **window_keys(shape),
    )
    return Eagle3SpeculatorConfig(
        architectures=["Eagle3DraftModel"],
        transformer_layer_config=layer,
        draft_vocab_size=shape.vocab_size,
        eagle_aux_hidden_state_layer_ids=layer_ids,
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


def stored_config(content: dict[str, Any]) -> Eagle3SpeculatorConfig:
    config = Eagle3SpeculatorConfig.from_dict(copy.deepcopy(content))
    config.transformer_layer_config._attn_implementation = "sdpa"
    return config


def window_of(model: Eagle3DraftModel) -> int | None:
    return model.sliding_window if model.uses_sliding_window_attn else None


def assemble(config: Eagle3SpeculatorConfig, tensors: Mapping[str, Tensor]) -> Eagle3DraftModel:
    """Build the model around these tensors. At Kimi's size its constructor would allocate 16 GB in vain."""
    with torch.device("meta"):
        model = Eagle3DraftModel(config)
    if "verifier_norm.weight" not in tensors:
        del model.verifier_lm_head, model.verifier_norm
    model.load_state_dict(tensors, assign=True)
    model.rotary_emb = type(model.rotary_emb)(model.rotary_emb.config)
    return model
