from pydantic import Field, PositiveFloat

from eagle3pipe.settings.fields import Duration, Section


class PreflightSettings(Section):
    waive: list[str] = Field(default_factory=list)
    """Ids of failed checks to go past."""
    rehearse: bool = False
    """Before the download, try vLLM on dummy weights and a few layers; and the trainer, also on a CPU."""
    probe_timeout: Duration = 600
    """Experimental. Longest wait for one probe, such as one start of the rehearsed trainer."""
    prefill_rate: PositiveFloat | None = None
    """Experimental. Prefill tokens a second that the plan assumes. Default: as measured, or a guess."""
    decode_rate: PositiveFloat | None = None
    """Experimental. The same for generation, over all requests in flight."""
