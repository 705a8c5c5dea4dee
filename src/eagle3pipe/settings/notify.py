from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr

from eagle3pipe.settings.fields import Section


class NotifySettings(Section):
    urls: Annotated[list[SecretStr], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = Field(
        default_factory=list
    )
    """Apprise addresses that hear when a run ends, fails, stalls or is killed. They are never stored or
    shown."""
