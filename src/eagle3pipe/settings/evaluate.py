from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, PrivateAttr, model_validator

from eagle3pipe.settings.data import Source
from eagle3pipe.settings.fields import RESOLVED, Affects, Neutral, Section

CHOOSING_SHARE = 1 / 3  # of the held-out sessions; the others give the verdict


class EvaluateSettings(Section):
    path: Annotated[str | None, Affects.PROMPTS, RESOLVED] = None
    """Prompts to measure on: a file, folder, glob or hub dataset. Default: the held-out split."""
    config: Annotated[str | None, Affects.PROMPTS, Neutral(None)] = None
    """Configuration (subset) of that hub dataset."""
    split: Annotated[str | None, Affects.PROMPTS, Neutral(None)] = None
    """Its split. Default: `test`, `validation` or the only one."""
    max_samples: Annotated[PositiveInt, Affects.PROMPTS] = 256
    """Most prompts to measure on. Up to half as many more choose among weights and drafts."""
    temperature: Annotated[NonNegativeFloat | None, Affects.EVALUATION_ANSWERS] = None
    """Sampling temperature of their answers; 0 is greedy. Default: what most of their rows say, or else
    `model.temperature`."""
    top_p: Annotated[float | None, Affects.EVALUATION_ANSWERS] = Field(None, gt=0, le=1)
    """Nucleus of that sampling. Default: likewise."""
    draft_tokens: Annotated[PositiveInt, Affects.SCORES] = 3
    """Tokens that the draft proposes at a time."""
    baseline: Annotated[str | None, Affects.SCORES] = None
    """A draft to measure on the same prompts, local or on the hub, such as the one that you serve now."""
    serve: Annotated[bool, Affects.SCORES] = False
    """Also measure in a real vLLM, which loads the model twice more: with and without the draft."""
    _optional: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _parts_need_a_dataset(self) -> Self:
        if self.path is None and (self.config or self.split):
            raise ValueError(
                "evaluate.config and evaluate.split choose a part of evaluate.path; set that too"
            )
        return self

    @property
    def max_choosing(self) -> int:
        return (self.max_samples + 1) // 2

    @property
    def source(self) -> Source:
        return Source(path=self.path, config=self.config, split=self.split)

    @property
    def baseline_is_optional(self) -> bool:
        """A preset chose it and the user did not, so no run fails for it. No setting gives this."""
        return self._optional

    def with_baseline(self, baseline: str | None, optional: bool = False) -> Self:
        evaluate = self.model_copy(update={"baseline": baseline})
        evaluate._optional = optional and baseline is not None
        return evaluate
