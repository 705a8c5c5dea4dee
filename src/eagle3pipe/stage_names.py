"""The stages in their order. Apart from the settings, so that `status` need not import those."""

from typing import Literal, get_args

StageName = Literal["preflight", "prepare", "fetch", "extract", "train", "export", "evaluate"]
STAGES: tuple[StageName, ...] = get_args(StageName)
