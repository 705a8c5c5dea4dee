"""How the target gets from its last state to its logits, found by running its own code.

Training computes them as `lm_head @ rms_norm(state, norm)`. Some models scale their logits, or store the
norm's multiplier less one, and both fit into `norm`. Others, which cap their logits for example, do not fit.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

_ROUNDING = 1e-4  # relative, in float32
_STATES = 16


@dataclass(frozen=True)
class HeadRule:
    """How a target's final norm and logits differ from Llama's, which are the default."""

    offset: int = 0  # added to the final norm's weight
    scale: float = 1.0  # of the logits
    may_tie: bool = True  # whether a checkpoint without a head means its embedding

    def multiplier(self, weight: Tensor) -> Tensor:
        """The `norm` that training needs, from the final norm's weight in the checkpoint."""
        return weight if (self.offset, self.scale) == (0, 1) else (weight.float() + self.offset) * self.scale


def find_head_rule(target: Target, trust_remote_code: bool) -> HeadRule | None:
    """Fit a rule by running a miniature of the target. Refuses a target that follows none.

    None if transformers cannot run this architecture.
    """
    from eagle3pipe.target.miniature import miniature, quietly

    for read_config, remote in _config_loaders(target, trust_remote_code):
        try:
            with quietly():
                return _fit(miniature(read_config(), remote, None), target)
        except Refusal:
            raise
        except Exception:  # a stranger's model code may raise anything
            log.debug("One way to build %s failed.", target.path, exc_info=True)
    return None


def _config_loaders(target: Target, trust_remote_code: bool) -> list[tuple[Callable[[], Any], bool]]:
    """Ways to load the config, each with whether it runs the model's own code.

    transformers' own come first: a model's code is often for an older transformers.
    """
    import transformers

    def of_the_named_class() -> Any:
        text = target.config.get("text_config") or target.config
        own = {key: value for key, value in text.items() if key not in ("model_type", "auto_map")}
        return getattr(transformers, text["architectures"][0]).config_class(**own)

    read = partial(transformers.AutoConfig.from_pretrained, target.folder)
    ways = [(lambda: read(trust_remote_code=False).get_text_config(), False), (of_the_named_class, False)]
    if trust_remote_code:
        ways.append((lambda: read(trust_remote_code=True), True))
    return ways


def _fit(model: Any, target: Target) -> HeadRule:
    import torch

    from eagle3pipe.target.miniature import decoder_of

    norm = decoder_of(model).norm
    head = model.get_output_embeddings().weight
    norm.weight.uniform_(0.5, 2)
    head.normal_(std=50 * target.hidden_size**-0.5)  # large logits, so that a cap on them shows
    # Small states show the norm's epsilon, and their mean whether it is subtracted.
    states = (torch.randn(_STATES, target.hidden_size) + 0.5) * torch.logspace(-3, 1, _STATES)[:, None]
    norm.register_forward_pre_hook(lambda *_: states[None])
    logits = model(input_ids=torch.ones(1, _STATES, dtype=torch.long), use_cache=False).logits[0]
    errors = []
    for offset in (0, 1):
        ours = torch.rms_norm(states, norm.weight.shape, norm.weight + offset, target.norm_eps) @ head.T
        scale = float((ours.double() * logits).sum() / ours.double().square().sum())
        errors.append(float((logits - scale * ours).norm() / logits.norm()))
        if errors[-1] < _ROUNDING:
            may_tie = target.text_config.get("tie_word_embeddings", model.config.tie_word_embeddings)
            return HeadRule(offset, 1.0 if abs(scale - 1) < _ROUNDING else scale, bool(may_tie))
    capped = " and its cap on them" if getattr(model.config, "final_logit_softcapping", None) else ""
    raise Refusal(
        f"The logits of {target.path} are not its head applied to an RMS norm of its last state: with its "
        f"{type(norm).__name__}{capped} they differ from that by {min(errors):.1%}, so a draft would learn "
        "another distribution than the model's.",
        "Choose a target of the Llama kind.",
    )
