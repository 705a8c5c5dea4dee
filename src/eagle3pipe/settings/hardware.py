import re
from typing import Annotated, Self

from pydantic import AfterValidator, ByteSize, Field, PositiveFloat, PositiveInt, model_validator

from eagle3pipe.settings.fields import Section


def _cuda_version(text: str) -> str:
    if not re.fullmatch(r"[12]\d(\.\d)?", text):
        raise ValueError(
            'write it like 13.0: what nvidia-smi shows as "CUDA Version", not its driver version'
        )
    return text if "." in text else f"{text}.0"


class HardwareSettings(Section):
    name: str = "auto"
    """`auto` probes this machine; a preset such as `sm120x8` describes another."""
    gpus: PositiveInt | None = None
    """Cards in the described machine."""
    gpu_memory: ByteSize | None = None
    """Memory of each of them, such as `96GiB`."""
    capability: str | None = Field(None, pattern=r"^\d+\.\d$")
    """Their compute capability, such as `12.0`."""
    cuda: Annotated[str, AfterValidator(_cuda_version)] | None = None
    """The newest CUDA that the described machine's driver supports, such as `13.0`, as `nvidia-smi` says."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables, such as NCCL's, for both the engine and the training ranks.
    `NCCL_P2P_DISABLE: auto` lets preflight [try peer-to-peer](preflight.md#peer-to-peer)."""
    step_costs: dict[PositiveInt, Annotated[dict[PositiveInt, PositiveFloat], Field(min_length=1)]] | None = (
        None
    )
    """What a step with a draft costs, in steps without one: by streams, then by draft tokens. The
    [estimate of speed](evaluation.md#speed) comes from it; `null` drops a preset's."""

    @model_validator(mode="after")
    def _described_in_full(self) -> Self:
        if len({value is None for value in (self.gpus, self.gpu_memory, self.capability)}) > 1:
            raise ValueError("set all of hardware.gpus, hardware.gpu_memory and hardware.capability, or none")
        return self
