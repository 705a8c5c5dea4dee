"""What every section of the settings is made of."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from eagle3pipe.system.units import parse_duration

Duration = Annotated[float, BeforeValidator(parse_duration), Field(ge=0)]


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
        """The values as JSON, less the named ones. Not for the id of anything stored: see `inputs.py`."""
        return self.model_dump(mode="json", exclude=set(names))
