"""The typed settings of a run, one file for each section."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PrivateAttr

from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.engine import EngineSettings
from eagle3pipe.settings.evaluate import EvaluateSettings
from eagle3pipe.settings.fields import Duration, Section
from eagle3pipe.settings.hardware import HardwareSettings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.settings.notify import NotifySettings
from eagle3pipe.settings.preflight import PreflightSettings
from eagle3pipe.settings.public import public_setting, withheld_words
from eagle3pipe.settings.shards import ShardSettings
from eagle3pipe.settings.train import DraftSettings, TrainSettings, WandbSettings
from eagle3pipe.stage_names import StageName


class RunSettings(Section):
    dir: str | None = None
    """The run folder. Default: `runs/<model>`, so repeating a command resumes it."""


class Settings(Section):
    model: ModelSettings
    run: RunSettings = RunSettings()
    until: StageName = "evaluate"
    """The last stage to run."""
    redo: StageName | None = None
    """A stage to run again although it is done."""
    retries: dict[StageName, NonNegativeInt] = {}  # noqa: RUF012
    """`retries.<stage>`: attempts after a failure, counted since the stage last saved any work."""
    timeouts: dict[Literal[StageName, "stall"], Duration | None] = {}  # noqa: RUF012
    """`timeouts.<stage>`: longest time for one attempt. `timeouts.stall`: longest time without progress
    before a stage is restarted; its default [follows the work](resuming.md#stalls), and 0 is no limit."""
    retry_delay: Duration = 10
    """Wait before the first retry; it doubles with each further one."""
    hardware: HardwareSettings = HardwareSettings()
    preflight: PreflightSettings = PreflightSettings()
    data: DataSettings = DataSettings()
    engine: EngineSettings = EngineSettings()
    shards: ShardSettings = ShardSettings()
    draft: DraftSettings = DraftSettings()
    train: TrainSettings = TrainSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    wandb: WandbSettings = WandbSettings()
    notify: NotifySettings = NotifySettings()
    _presets: dict[str, str] = PrivateAttr(default_factory=dict)
    _overrides: list[str] = PrivateAttr(default_factory=list)

    def chosen_with(self, presets: dict[str, str], overrides: list[str]) -> Self:
        """Return a copy that knows how the command chose these settings."""
        settings = self.model_copy()
        settings._presets = presets
        settings._overrides = overrides
        return settings

    @property
    def presets(self) -> dict[str, str]:
        """The presets that the command named, by group."""
        return self._presets

    @property
    def overrides(self) -> list[str]:
        """The dotted names of the settings that the command gave, rather than a preset or a default."""
        return self._overrides

    def changed(self, section: str, **values: object) -> Self:
        """Return a copy with these values in one section."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def public(self) -> dict[str, Any]:
        """Return the values as JSON, without secrets."""
        return public_setting("", self.model_dump(mode="json"))

    def secrets(self) -> list[str]:
        """Return the words that `public` leaves out, to keep them out of an engine's output too."""
        return withheld_words(self.model_dump(mode="json") | {"run": str(self.run_dir)})

    @property
    def model_name(self) -> str:
        custom = self.model.name == "custom"
        return Path(self.model.path).absolute().name if custom else self.model.name

    @property
    def runs_together(self) -> bool:
        """Whether engine and trainer work at the same time under a disk budget, or take turns."""
        if self.shards.placement != "auto":
            return self.shards.placement == "together"
        engine, train = self.engine.devices, self.train.devices
        apart = engine is not None and train is not None and not set(engine) & set(train)
        return apart or bool(self.engine.urls)

    @property
    def engine_stays(self) -> bool:
        """Whether it is up from one round to the next."""
        return self.runs_together or self.engine.keep

    @property
    def run_dir(self) -> Path:
        return Path(self.run.dir or f"runs/{self.model_name}").expanduser().absolute()
