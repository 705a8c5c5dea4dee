"""What every section of the settings is made of."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from eagle3pipe.system.units import parse_duration

Duration = Annotated[float, BeforeValidator(parse_duration), Field(ge=0)]


class Affects(Enum):
    """Marks a setting that decides a stored result. Its value goes into that result's id."""

    TARGET = auto()
    ROWS = auto()  # which rows are read from a dataset, and how
    SAMPLES = auto()
    GENERAL_SAMPLES = auto()
    PROMPTS = auto()  # to evaluate on
    ANSWERS = auto()
    EVALUATION_ANSWERS = auto()
    STATES = auto()
    WEIGHTS = auto()
    SCORES = auto()


# Marks a setting whose value stays out of ids. They hold what it resolves to, such as a file's contents.
RESOLVED = object()


@dataclass(frozen=True)
class Neutral:
    """Marks a setting that was added after the first release, with the value that behaves as before.

    Older run folders get that value, and at that value it stays out of ids. So adding it redoes no work.
    """

    value: Any


class Section(BaseModel):
    """The docstring under each field is its line on the settings page.

    A docstring that starts with "Experimental." marks a tuning knob that later releases may change.
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        validate_default=True,
    )

    def without(self, *names: str) -> dict[str, Any]:
        """The values as JSON, less the named ones. Not for the id of anything stored: see `effects.py`."""
        return self.model_dump(mode="json", exclude=set(names))
