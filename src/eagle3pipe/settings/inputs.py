from eagle3pipe.settings.effects import id_inputs as named_inputs  # noqa: F401  MOVED
from eagle3pipe.settings.fields import Affects

TOKENIZING = SAMPLES = Affects.SAMPLES
READING = Affects.ROWS
PROMPTS = Affects.PROMPTS
GENERAL = Affects.GENERAL_SAMPLES
