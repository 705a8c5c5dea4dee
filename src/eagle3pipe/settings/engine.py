import re
from typing import Annotated, Literal

from pydantic import AfterValidator, ByteSize, Field, JsonValue, NonNegativeInt, PositiveInt

from eagle3pipe.settings.fields import Duration, Neutral, Section

USUAL_CONCURRENCY = 64


def _server_root(url: str) -> str:
    """OpenAI clients are given the address with `/v1`, and /health and /tokenize lie above that."""
    if not re.fullmatch(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/\S*)?", url):
        raise ValueError("write a server's address like http://HOST:8000, with its key in VLLM_API_KEY")
    return url.rstrip("/").removesuffix("/v1")


class EngineSettings(Section):
    backend: Literal["transformers", "vllm"] = "transformers"
    """The server that holds the target: the embedded one for small models, or vLLM."""
    python: str | None = None
    """vLLM's interpreter. Default: the one that `scripts/install-engine` built, else this one."""
    tensor_parallel_size: PositiveInt = 1
    """GPUs that vLLM spreads the target over."""
    devices: list[NonNegativeInt] | None = None
    """GPUs that the engine may use. Default: all."""
    flags: dict[str, JsonValue] = Field(default_factory=dict)
    """Options of `vllm serve` by name, as presets set them: `true` for a switch, `null` to drop one."""
    args: list[str] = Field(default_factory=list)
    """More arguments for `vllm serve`. They win over `engine.flags`, and leave the others in place."""
    env: dict[str, str] = Field(default_factory=dict)
    """More environment variables for the engine."""
    urls: list[Annotated[str, AfterValidator(_server_root)]] = Field(default_factory=list)
    """Running vLLM servers to extract from, instead of starting one."""
    answer_urls: list[Annotated[str, AfterValidator(_server_root)]] = Field(default_factory=list)
    """Your running vLLM or SGLang servers of this model. They write the answers, so that the engine needs
    the GPUs only to prefill them."""
    answer_concurrency: PositiveInt = 8
    """Requests in flight to each server of `engine.answer_urls`."""
    answer_first: Annotated[bool | Literal["auto"], Neutral(False)] = "auto"
    """Whether a plain vLLM writes all answers before the engine prefills them, for one more model load.
    `auto`: if 5 million tokens or more are to be generated."""
    keep: bool = False
    """Leave the engine up after extraction."""
    idle_timeout: Duration = 600
    """An engine that no run has used for this long stops itself. Of several runs, the longest holds."""
    load_timeout: Duration = 3600
    """Longest wait for the model to load."""
    request_timeout: Duration = 1800
    """Longest wait for one answer and its states."""
    concurrency: PositiveInt | None = None
    """Experimental. Requests in flight to each server. Default: as many as keep vLLM's cache full; 64 for a
    server that reports none, and where serving is timed."""
    handover_dir: str | None = None
    """Folder through which the engine hands states over. Default: one in `/dev/shm`."""
    handover_size: ByteSize = ByteSize(2 * 10**9)
    """Experimental. Most bytes that requests in flight may put there."""
    min_cosine: float = Field(0.99, ge=0, le=1)
    """Experimental. Least median cosine at which the canary takes two sets of states for the same, where no
    expert routing can differ. A lower value loosens its other limits too."""
    max_set_aside: float = Field(0.01, ge=0, le=1)
    """Share of samples that may be set aside because the engine always fails on them."""

    @property
    def fixed_concurrency(self) -> int:
        """Where the number of requests in flight cannot follow the engine's cache."""
        return self.concurrency or USUAL_CONCURRENCY
