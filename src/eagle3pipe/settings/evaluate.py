from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveInt, PrivateAttr

from eagle3pipe.settings.fields import Section


class EvaluateSettings(Section):
    path: str | None = None
    """Prompts to measure on. Default: the held-out split."""
    max_samples: PositiveInt = 256
    """Most prompts to measure on."""
    temperature: NonNegativeFloat = 0.0
    """Sampling temperature of their answers; 0 is greedy. Use the one that you serve at."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus of that sampling."""
    draft_tokens: PositiveInt = 3
    """Tokens that the draft proposes at a time."""
    baseline: str | None = None
    """A draft to measure on the same prompts, local or on the hub, such as the one that you serve now."""
    serve: bool = False
    """Also measure in a real vLLM, which loads the model twice more: with and without the draft."""
    _optional: bool = PrivateAttr(False)

    @property
    def baseline_is_optional(self) -> bool:
        """A preset chose it and the user did not, so no run fails for it. No setting gives this."""
        return self._optional

    def with_baseline(self, baseline: str | None, optional: bool = False) -> Self:
        evaluate = self.model_copy(update={"baseline": baseline})
        evaluate._optional = optional and baseline is not None
        return evaluate
