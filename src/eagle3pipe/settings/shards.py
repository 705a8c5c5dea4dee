from typing import Annotated, Literal

from pydantic import ByteSize, PositiveInt

from eagle3pipe.settings.fields import Neutral, Section
from eagle3pipe.states import Dtype


class ShardSettings(Section):
    dtype: Annotated[Dtype, Neutral("bfloat16")] = "bfloat16"
    """How new training shards store states. `fp8` takes half the disk. Changing it redoes no work."""
    max_tokens: PositiveInt = 16384
    """Size of one shard. A longer sample gets a shard to itself."""
    disk_budget: ByteSize | None = None
    """Cap on the `shards` folder, such as `2TB`. Unset keeps every shard."""
    placement: Literal["auto", "together", "alternate"] = "auto"
    """Under a budget, whether engine and trainer run at once or take turns. `auto`: at once if
    `engine.urls` is set or `engine.devices` and `train.devices` do not overlap."""
