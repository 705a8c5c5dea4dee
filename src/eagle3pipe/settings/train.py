from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from eagle3pipe.settings.fields import Section


class DraftSettings(Section):
    vocab_size: PositiveInt | None = 32000
    """Tokens that the draft can propose, the most frequent ones. `null`: the target's whole vocabulary."""


class TrainSettings(Section):
    epochs: PositiveInt = 4
    """Passes over the samples."""
    max_steps: PositiveInt | None = None
    """Stop after this many optimizer steps, even within an epoch."""
    lr: PositiveFloat = 1e-3
    """Peak learning rate."""
    checkpoint_every: PositiveInt = 500
    """Steps between checkpoints."""
    nproc: PositiveInt = 1
    """Training ranks on each node."""
    devices: list[NonNegativeInt] | None = None
    """GPUs that training may use. Default: all."""
    init_from: str | None = None
    """A draft to start from, local or on the hub."""


class WandbSettings(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` is `online` if you are logged in to W&B, else `offline`."""
    project: str = "eagle3pipe"
    """The W&B project."""
