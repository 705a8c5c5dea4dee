from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from eagle3pipe.settings.fields import Section


class DataSettings(Section):
    path: str | None = None
    """File, folder, glob or hub dataset. Default: the bundled prompts."""
    max_samples: PositiveInt | None = None
    """Most samples to use, the held-out split included."""
    max_length: int = Field(2048, ge=8)
    """Most tokens in a sample, prompt and answer together."""
    responses: Literal["generate", "keep"] = "generate"
    """`generate`: the target writes the answers (better drafts). `keep`: use the dataset's."""
    max_rejected: float = Field(0.2, ge=0, le=1)
    """Share of rejected rows above which the run stops."""
    max_new_tokens: PositiveInt = 512
    """Most tokens in one generated answer."""
    temperature: NonNegativeFloat = 0.0
    """Sampling temperature of generated training answers; 0 is greedy."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus of that sampling."""
    seed: int = 0
    """Seed of that sampling."""
