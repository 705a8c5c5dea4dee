import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from eagle3pipe.settings.fields import RESOLVED, Affects, Neutral, Section

RowPart = Literal["messages", "prompt", "context", "answer", "system", "reasoning", "tools"]
Responses = Literal["generate", "keep"]
Role = Literal["system", "user", "assistant", "tool", "function_call"]
_MOST_HELD_OUT_OF_HUB = 512


class Source(Section):
    """One dataset, and how to read it."""

    path: Annotated[str | None, Affects.ROWS, RESOLVED] = None
    """File, folder, glob or hub dataset. Default: the bundled prompts."""
    config: Annotated[str | None, Affects.ROWS] = None
    """Configuration (subset) of a hub dataset."""
    split: Annotated[str | None, Affects.ROWS] = None
    """Split of a hub dataset or of a dataset folder. Default: `train` or the only one; in a folder
    of plain files, all of them."""
    columns: Annotated[dict[RowPart, str], Affects.ROWS] = {}  # noqa: RUF012
    """`data.columns.<part>`: the column that holds `messages`, `prompt`, `context`, `answer`, `system`,
    `reasoning` or `tools`, or a dotted path such as `request.messages`. Default: found by its name."""
    roles: Annotated[dict[str, Role], Affects.ROWS] = {}  # noqa: RUF012
    """`data.roles.<name>`: what a speaker of the dataset is: `system`, `user`, `assistant`, `tool` or
    `function_call`."""


class MixedSource(Source):
    path: Annotated[str, Affects.ROWS, RESOLVED]
    """File, folder, glob or hub dataset."""
    weight: Annotated[PositiveFloat, Affects.ROWS] = 1.0
    """Its share of the rows read, relative to the other weights."""
    responses: Annotated[Responses | None, Affects.ROWS, Neutral(None)] = None
    """`keep` or `generate`, for this source. Default: `data.responses`."""


class DataSettings(Source):
    mix: Annotated[list[MixedSource], Affects.ROWS, Affects.STATES, RESOLVED] = []  # noqa: RUF012
    """Several datasets in place of `data.path`, each with `path` and optionally `weight`,
    `responses`, `config`, `split`, `columns` and `roles`."""
    max_samples: Annotated[PositiveInt | None, Affects.SAMPLES] = None
    """Most samples to use, the held-out split included."""
    shuffle: Annotated[bool | None, Affects.SAMPLES] = None
    """Draw those from all the data instead of taking its first rows. Default: yes for your own files."""
    general_share: Annotated[float, Affects.GENERAL_SAMPLES, Affects.STATES, Neutral(0.0)] = Field(
        0.0, ge=0, lt=1
    )
    """Share of the training samples that are general prompts, against forgetting. They come on top of
    `data.max_samples`, and none is held out."""
    general_path: Annotated[str | None, Affects.GENERAL_SAMPLES, RESOLVED] = None
    """Where those come from: a file, folder, glob or hub dataset. Default: the bundled prompts."""
    max_length: Annotated[int, Affects.SAMPLES, Affects.ANSWERS] = Field(2048, ge=8)
    """Most tokens in a sample, prompt and answer together."""
    responses: Annotated[Responses, Affects.SAMPLES, Affects.STATES] = "generate"
    """`generate`: the target writes the answers (better drafts). `keep`: use the dataset's."""
    held_out: Annotated[float, Affects.SAMPLES] = Field(0.1, gt=0, lt=1)
    """Share of the sessions that is kept out of training."""
    max_held_out: Annotated[PositiveInt | None, Affects.SAMPLES] = None
    """Most samples to hold out; later sessions all train. Default: 512 of a hub dataset, and no limit for
    files, since a session's side would then depend on their order."""
    max_rejected: float = Field(0.2, ge=0, le=1)
    """Share of rejected rows above which the run stops."""
    max_new_tokens: Annotated[PositiveInt, Affects.ANSWERS] = 512
    """Most tokens in one generated answer."""
    temperature: Annotated[NonNegativeFloat, Affects.ANSWERS] = 0.0
    """Sampling temperature of generated training answers; 0 is greedy."""
    top_p: Annotated[float, Affects.ANSWERS] = Field(1.0, gt=0, le=1)
    """Nucleus of that sampling."""
    seed: Annotated[int, Affects.ANSWERS] = 0
    """Seed of that sampling."""

    @model_validator(mode="after")
    def _one_way_to_name_the_data(self) -> Self:
        if self.mix and self.path is not None:
            raise ValueError("data.path and data.mix are both set; add data.path=null to use the mix")
        if self.mix and (self.config or self.split):
            raise ValueError("data.config and data.split do not hold for data.mix; set them in its entries")
        return self

    @property
    def holds_general(self) -> bool:
        """Whether the data itself has the general prompts, as a preset's has."""
        return any(source.path == self.general_path for source in self.sources)

    @property
    def general(self) -> Source | None:
        """The general prompts to mix in, if any. The target must answer them."""
        return Source(path=self.general_path) if self.general_share and not self.holds_general else None

    def responses_of(self, source: Source) -> Responses:
        return (isinstance(source, MixedSource) and source.responses) or self.responses

    @property
    def generates(self) -> bool:
        """Whether the target answers any of the training prompts."""
        return bool(self.general) or "generate" in map(self.responses_of, self.sources)

    @property
    def keeps(self) -> bool:
        """Whether any of the data's own answers are used."""
        return "keep" in map(self.responses_of, self.sources)

    def most_held_out(self, is_local: bool) -> float:
        return self.max_held_out or (math.inf if is_local else _MOST_HELD_OUT_OF_HUB)

    def general_samples(self, own: int) -> int:
        """How many of them go with `own` training samples."""
        return round(own * self.general_share / (1 - self.general_share)) if self.general else 0

    @property
    def sources(self) -> list[MixedSource | Source]:
        """The entries of a mix add to `data.columns` and `data.roles`, which hold for all of them."""
        return [
            entry.model_copy(
                update={"columns": self.columns | entry.columns, "roles": self.roles | entry.roles}
            )
            for entry in self.mix
        ] or [Source(**self.model_dump(include=set(Source.model_fields)))]
