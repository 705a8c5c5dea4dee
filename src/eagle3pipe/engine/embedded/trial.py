"""Whether the embedded engine computes this architecture rightly, tried on a miniature of it.

The engine packs requests into one row and keeps only keys and values between steps. That is wrong, without
any error, for a model whose tokens also meet outside attention: in a recurrent layer or a convolution.
"""

from typing import Any

import torch
from transformers import AutoConfig
from transformers.quantizers import AutoHfQuantizer

from eagle3pipe.engine.embedded.batcher import Batcher, Generation
from eagle3pipe.system.errors import one_line
from eagle3pipe.target.facts import Target
from eagle3pipe.target.miniature import VOCABULARY, WINDOW, decoder_of, miniature, quietly

_ROUNDING = 0.01  # of states, which are handed over in bfloat16


def find_fault(target: Target, trust_remote_code: bool, length: int) -> str | None:
    """What would go wrong with sequences of up to `length` tokens. It needs none of the target's weights."""
    try:
        with quietly():
            config = AutoConfig.from_pretrained(target.folder, trust_remote_code=trust_remote_code)
            quantization = getattr(config, "quantization_config", None)
            if quantization and AutoHfQuantizer.supports_quant_method(quantization):
                AutoHfQuantizer.from_config(quantization).validate_environment(device_map=None)
            error = _largest_error(miniature(config, trust_remote_code, length))
    except Exception as failure:  # a stranger's model code may raise anything
        return one_line(f"{type(failure).__name__}: {failure}")
    return None if error < _ROUNDING else f"its states differ from those of transformers by {error:.0%}"


def _largest_error(model: Any) -> float:
    """The largest relative difference in last states between three requests in a batch and each alone."""
    batcher = Batcher(model, [len(decoder_of(model).layers)])
    asked = [Generation(torch.randint(VOCABULARY, [size]).tolist(), 4) for size in (3, WINDOW, 2 * WINDOW)]
    for each in asked:
        batcher.inbox.put(each)
    while not all(each.done.is_set() for each in asked):
        batcher.step()
    model.config._attn_implementation = "eager"
    expected: list[torch.Tensor] = []
    decoder_of(model).norm.register_forward_pre_hook(lambda _, inputs: expected.append(inputs[0][0]))
    for each in asked:
        model(input_ids=torch.tensor([each.prompt + each.answer[:-1]]), use_cache=False)
    found = torch.cat([piece[:, 0] for each in asked for piece in each.states])
    right = torch.cat(expected)
    return float(((found - right).norm(dim=-1) / right.norm(dim=-1)).max())
