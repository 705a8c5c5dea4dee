"""Stored drafts in which no weight is at its default."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from eagle3pipe.drafts.eagle3.draft import DraftSpec
from eagle3pipe.drafts.eagle3.kinds import shape_of
from eagle3pipe.drafts.eagle3.layer_ids import KEY
from eagle3pipe.drafts.io.given import find_draft
from eagle3pipe.settings.train import DraftSettings
from eagle3pipe.target.weights import TargetTensors


def save_draft(folder, target, layer_ids=(2, 4, 5), rope=None, window=None, **settings):
    """In the format of a training's export."""
    shape = replace(shape_of(DraftSettings(**settings), target), window=window)
    shape, generator = replace(shape, rope=shape.rope | (rope or {})), torch.Generator().manual_seed(0)
    weights = {
        name: torch.rand(size, generator=generator) + 0.5
        if len(size) == 1
        else torch.randn(size, generator=generator) * size[1] ** -0.5
        for name, size in shape.tensors(target.hidden_size).items()
    }
    token_ids = sorted(torch.randperm(target.vocab_size, generator=generator)[: shape.vocab_size].tolist())
    spec = DraftSpec(shape, list(layer_ids), token_ids)
    folder.mkdir(parents=True)
    save_file(spec.as_served(weights, TargetTensors.load(target)), folder / "model.safetensors")
    shape.write_config(target, spec.layer_ids, "float32", folder / "config.json")
    return find_draft(str(folder), folder.parent)


def as_published(draft, folder, target, nested_ids):
    """Flat, in two files under `model.midlayer.`, without embedding or head, and with SGLang's ids alone."""
    shape, stored = draft.shape(target), load_file(draft.path("model.safetensors"))
    config = shape.flat_config(target, "float32") | {"eagle_config": {KEY: nested_ids}}
    del config["max_position_embeddings"], stored["embed_tokens.weight"], stored["lm_head.weight"]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for part in range(2):
        tensors = {name.replace("layers.0.", "model.midlayer."): stored[name] for name in [*stored][part::2]}
        save_file(tensors, folder / f"model-0000{part + 1}-of-00002.safetensors")
    return find_draft(str(folder), folder.parent)
