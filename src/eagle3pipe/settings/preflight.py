from pydantic import Field

from eagle3pipe.settings.fields import Section


class PreflightSettings(Section):
    waive: list[str] = Field(default_factory=list)
    """Ids of failed checks to go past."""
