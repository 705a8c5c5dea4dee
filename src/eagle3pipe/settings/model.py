from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PrivateAttr

from eagle3pipe.settings.fields import RESOLVED, Affects, Neutral, Section


class ModelSettings(Section):
    name: str = "custom"
    """The preset's name; it names the run and its folder. `custom` takes the last part of `model.path`."""
    path: Annotated[str, Affects.TARGET, RESOLVED]
    """The target: a hub id or a local folder."""
    revision: Annotated[str | None, Affects.TARGET, RESOLVED] = None
    """Hub branch, tag or commit. It is resolved once and kept for the run folder."""
    layer_ids: Annotated[list[NonNegativeInt] | None, Affects.STATES, RESOLVED] = Field(
        None, min_length=3, max_length=3
    )
    """The three layers that feed the draft; id i is the input of layer i. Default: 2, n // 2, n - 3."""
    public_draft: Annotated[str | None, Affects.WEIGHTS, RESOLVED] = None
    """The best draft that is published for this target. `+recipe=finetune` starts from it. As the baseline
    of a preset, it is left out with a warning if it cannot be had."""
    trust_remote_code: Annotated[bool, Affects.SAMPLES] = False
    """Run the Python code that comes with the model."""
    thinking: Annotated[bool | None, Affects.SAMPLES] = None
    """Turn the chat template's reasoning on or off. Default: the template's own choice."""
    temperature: Annotated[NonNegativeFloat, Affects.EVALUATION_ANSWERS, Neutral(0.0)] = 0.0
    """The temperature that you serve at, for evaluation prompts whose rows name none."""
    top_p: Annotated[float, Affects.EVALUATION_ANSWERS, Neutral(1.0)] = Field(1.0, gt=0, le=1)
    """The nucleus, likewise."""
    _more_layer_ids: list[int] = PrivateAttr(default_factory=list)

    @property
    def more_layer_ids(self) -> list[int]:
        """That the engine captures as well, for other drafts that are measured. No setting gives them."""
        return self._more_layer_ids

    def with_layers(self, layer_ids: list[int] | None, more: list[int]) -> Self:
        model = self.model_copy(update={"layer_ids": layer_ids})
        model._more_layer_ids = more
        return model
