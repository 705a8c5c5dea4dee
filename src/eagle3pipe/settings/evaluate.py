from pydantic import PositiveInt

from eagle3pipe.settings.fields import Section


class EvaluateSettings(Section):
    path: str | None = None
    """Prompts to measure on. Default: the held-out split."""
    max_samples: PositiveInt = 256
    """Most prompts to measure on."""
    draft_tokens: PositiveInt = 3
    """Tokens that the draft proposes at a time."""
    serve: bool = False
    """Also measure in a real vLLM, which loads the model twice more: with and without the draft."""
