from pydantic import Field, NonNegativeInt

from eagle3pipe.settings.fields import Section


class ModelSettings(Section):
    name: str = "custom"
    """The preset's name; it names the run and its folder. `custom` takes the last part of `model.path`."""
    path: str
    """The target: a hub id or a local folder."""
    revision: str | None = None
    """Hub branch, tag or commit. It is resolved once and kept for the run folder."""
    layer_ids: list[NonNegativeInt] | None = Field(None, min_length=3, max_length=3)
    """The three layers that feed the draft; id i is the input of layer i. Default: 2, n // 2, n - 3."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    thinking: bool | None = None
    """Turn the chat template's reasoning on or off. Default: the template's own choice."""
