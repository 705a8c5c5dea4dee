"""What a finished evaluation comes to, for the summary and the report alike."""

import shlex
from contextlib import suppress
from functools import cached_property
from typing import Any

from eagle3pipe.drafts.kinds import kind_reading
from eagle3pipe.drafts.layer_ids import read_layer_ids, sglang_layer_ids, vllm_layer_ids
from eagle3pipe.drafts.window import overreach
from eagle3pipe.engine.sglang import sglang_command
from eagle3pipe.engine.vllm import serve_command, served_length
from eagle3pipe.evaluation.speed import speed_of
from eagle3pipe.pipeline.evaluating import measurements
from eagle3pipe.pipeline.ranking import Ranking
from eagle3pipe.pipeline.report.verdict import describe_rates, too_slow
from eagle3pipe.pipeline.run import Run
from eagle3pipe.system.errors import Refusal

UNKNOWN_SPEED = "Not known. evaluate.serve=true measures it, and hardware.step_costs gives an estimate."


class Findings:
    def __init__(self, run: Run) -> None:
        self._settings, self._target, self._root = run.settings, run.artifacts.target, run.artifacts.root
        self.ranking = Ranking(run.record)
        self.measured = self.ranking.named(measurements(run.artifacts)[0].name)  # that of evaluation.json
        self.best = self.ranking.ranked[0]

    @cached_property
    def speed(self) -> dict[str, Any] | None:
        """Of the best draft."""
        score = self.best.score
        return speed_of(score.figures, self._settings.hardware.step_costs) if score else None

    @property
    def served_rates(self) -> str | None:
        """The tokens per second in vLLM with this run's draft, unless `speed` shows them already."""
        served = self.measured.score and self.measured.score.figures.get("served")
        if not served or (self.measured is self.best and "agreement" in served):
            return None
        return describe_rates(served)

    @property
    def serve_label(self) -> str:
        return "To try it anyway" if too_slow(self.best, self.ranking) else "Serve it"

    @property
    def serve_command(self) -> str:
        config = self.best.origin.config
        kind, layers = kind_reading(config), read_layer_ids(config, self._target)
        if vllm_layer_ids(config, self._target) != layers or kind.mended_for_vllm(config) != config:
            export = shlex.join(["eagle3pipe", "export", str(self._root), "DEST", "--draft", self.best.name])
            return f"{export}  # and serve that: vLLM would misread the config in its own folder"
        speculation = kind.speculation(kind.read_shape(config, self._target), self.best.folder, self._target)
        return serve_command(self._settings, self._target, speculation)

    @property
    def sglang_command(self) -> str | None:
        """If the best draft is an export for SGLang. Only its card tells, since vLLM reads its config too."""
        ours, best = self.measured.score, self.best.score
        # An export ranks just behind the draft that it is a copy of.
        draft = self.measured if ours and best and ours.length == best.length else self.best
        config, folder = draft.origin.config, draft.folder
        with suppress(OSError, Refusal):
            for_sglang = b"sglang serve" in (folder / "README.md").read_bytes()
            if for_sglang and sglang_layer_ids(config, self._target) == read_layer_ids(config, self._target):
                shape = kind_reading(config).read_shape(config, self._target)
                return sglang_command(self._settings, self._target, folder, shape.uses_mla, shape.window)
        return None

    @property
    def length_warnings(self) -> list[str]:
        """Of the draft that `serve_command` serves."""
        origin, served = self.best.origin, served_length(self._settings, self._target)
        shape = kind_reading(origin.config).read_shape(origin.config, self._target)
        found = overreach(shape, origin.trained_length, served)
        return [" ".join(found)] if found else []
