"""Tiny drafts and batches, and speculators' own answer for them."""

import torch

from eagle3pipe.drafts.eagle3.batch import Batch
from eagle3pipe.drafts.eagle3.draft import assemble
from eagle3pipe.drafts.eagle3.llama import LlamaShape
from eagle3pipe.drafts.eagle3.mla import MlaShape
from eagle3pipe.drafts.eagle3.model import vocabulary_maps

WIDTH, VOCABULARY = 32, 96


def make_model(seed=0, vocabulary=48, train_head=False, layer=None, **options):
    """speculators' model. No weight is at its default, and the draft's head is not the target's."""
    from speculators.config import SpeculatorsConfig, VerifierConfig
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig
    from transformers import AutoConfig

    shape = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_hidden_layers": 1,
        "vocab_size": VOCABULARY,
    }
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(**shape | (layer or {}), attn_implementation="sdpa"),
        draft_vocab_size=vocabulary,
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            default_proposal_method="greedy",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            verifier=VerifierConfig(name_or_path=None, architectures=[]),
        ),
        **options,
    )
    model = Eagle3DraftModel(config)
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5, generator=generator)
        else:
            parameter.data.normal_(0, parameter.shape[1] ** -0.5, generator=generator)
    model.lm_head.weight.requires_grad_(train_head)
    return model


def from_speculators(theirs):
    """Our model around the same tensors."""
    tensors, config = theirs.state_dict(), theirs.config.to_dict()
    target = tensors.pop("verifier_norm.weight"), tensors.pop("verifier_lm_head.weight")
    shape = LlamaShape.from_config(config, *theirs.embed_tokens.weight.shape)
    model = assemble(shape, tensors, LlamaShape.max_positions(config))
    model.target_norm, model.target_head = target
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(theirs.get_parameter(name).requires_grad)
    return model


def as_speculators(config, tensors):
    """speculators' model around these tensors, from its own config."""
    from speculators.models.eagle3 import Eagle3DraftModel

    config.transformer_layer_config._attn_implementation = "sdpa"
    model = Eagle3DraftModel(config)
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert not unexpected and all(name.startswith("verifier_") for name in missing)
    return model


def make_llama(**options):
    return from_speculators(make_model(**options))


def sliding(window):
    """Keys for a layer's config."""
    keys = {"layer_types": ["sliding_attention"], "sliding_window": window, "use_sliding_window": True}
    return keys if window else {}


# As the public Kimi draft's, but so short that a test's tokens lie beyond it.
YARN = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 16, "beta_fast": 1.0}
YARN |= {"beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MLA_CONFIG = {
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "model_type": "kimi_k2",
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "vocab_size": VOCABULARY,
    "rope_theta": 50000.0,
    "rope_scaling": YARN,
}


def random_weights(sizes, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.rand(size, generator=generator) + 0.5
        if len(size) == 1
        else torch.randn(size, generator=generator) * size[1] ** -0.5
        for name, size in sizes.items()
    }


def make_mla(seed=0, vocabulary=48, train_head=False, **config):
    shape = MlaShape.from_config(MLA_CONFIG | {"draft_vocab_size": vocabulary} | config, VOCABULARY, WIDTH)
    frozen = {
        "embed_tokens.weight": (VOCABULARY, WIDTH),
        "target_norm": (WIDTH,),
        "target_head": (vocabulary, WIDTH),
    }
    tensors = random_weights(shape.tensors(WIDTH) | frozen, seed)
    target = tensors.pop("target_norm"), tensors.pop("target_head")
    model = assemble(
        shape, tensors | vocabulary_maps(list(range(vocabulary)), VOCABULARY), 4096
    ).requires_grad_()
    model.target_norm, model.target_head = target
    model.embed_tokens.requires_grad_(False)
    model.lm_head.weight.requires_grad_(train_head)
    return model


def make_batch(masks, seed=0):
    """One document for each list of booleans."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.tensor([bool(flag) for document in masks for flag in document])
    return Batch(
        states=torch.randn(len(mask), 3 * WIDTH, generator=generator).bfloat16(),
        last_states=torch.randn(len(mask), WIDTH, generator=generator).bfloat16(),
        input_ids=torch.randint(VOCABULARY, (len(mask),), generator=generator),
        loss_mask=mask,
        lengths=[len(document) for document in masks],
    )


def conversations(seed):
    """Two documents of different lengths, each a prompt and an answer."""
    return make_batch([[0] * 3 + [1] * (9 + seed % 5), [0] * (2 + seed % 3) + [1] * 20], seed)


def speculators_step(model, batch, settings):
    """Their metrics; the gradients are left in `model`."""
    from speculators.losses import resolve_loss_config

    def padded(tensor, fill=0):
        gap = torch.full((settings.ttt_steps, *tensor.shape[1:]), fill, dtype=tensor.dtype)
        return torch.cat([tensor, gap])[None]

    lengths = torch.tensor(batch.lengths)
    _, loss, metrics = model(
        hidden_states=padded(batch.states.float()),
        verifier_last_hidden_states=padded(batch.last_states.float()),
        input_ids=padded(batch.input_ids),
        loss_mask=padded(batch.loss_mask),
        document_ids=padded(torch.arange(len(lengths)).repeat_interleave(lengths), -1),
        position_ids=padded(torch.cat([torch.arange(1, n + 1) for n in batch.lengths])),
        ttt_steps=settings.ttt_steps,
        ttt_step_loss_decay=settings.ttt_decay,
        loss_config=resolve_loss_config(settings.loss, "eager"),
    )
    loss.backward()
    return {name: float(value) for name, value in metrics.items()}


def distance(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm().clamp(min=1e-12)).item()
