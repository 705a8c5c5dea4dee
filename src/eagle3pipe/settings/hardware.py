from typing import Self

from pydantic import ByteSize, Field, PositiveInt, model_validator

from eagle3pipe.settings.fields import Section


class HardwareSettings(Section):
    name: str = "auto"
    """`auto` probes this machine; a preset such as `sm120x8` describes another."""
    gpus: PositiveInt | None = None
    """Cards in the described machine."""
    gpu_memory: ByteSize | None = None
    """Memory of each of them, such as `96GiB`."""
    capability: str | None = Field(None, pattern=r"^\d+\.\d$")
    """Their compute capability, such as `12.0`."""
    cuda: str | None = Field(None, pattern=r"^\d+\.\d+$")
    """The newest CUDA that the described machine's driver supports, such as `13.0`, as `nvidia-smi` says."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables, such as NCCL's, for both the engine and the training ranks."""

    @model_validator(mode="after")
    def _described_in_full(self) -> Self:
        if len({value is None for value in (self.gpus, self.gpu_memory, self.capability)}) > 1:
            raise ValueError("set all of hardware.gpus, hardware.gpu_memory and hardware.capability, or none")
        return self
