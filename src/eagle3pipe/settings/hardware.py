from pydantic import Field

from eagle3pipe.settings.fields import Section


class HardwareSettings(Section):
    name: str = "auto"
    """`auto` probes this machine; a preset such as `sm120x8` describes another."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables, such as NCCL's, for both the engine and the training ranks."""
