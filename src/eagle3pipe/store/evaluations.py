"""`evaluations/<id>/`: what is kept of one draft on one set of answers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3pipe.store.migrate import with_later_figures
from eagle3pipe.system.files import fingerprint, read_if_whole


def evaluation_id_inputs(draft: str | None, states: str, draft_tokens: int | None) -> dict[str, Any]:
    return {"the draft": draft, "the evaluation prompts": states, "evaluate.draft_tokens": draft_tokens}


@dataclass(frozen=True)
class StoredEvaluation:
    folder: Path

    @staticmethod
    def of(run_dir: Path, inputs: dict[str, Any]) -> "StoredEvaluation":
        return StoredEvaluation(run_dir / "evaluations" / fingerprint(inputs))

    @property
    def about(self) -> Path:
        """Says which draft was measured on which answers."""
        return self.folder / "about.json"

    @property
    def replayed(self) -> Path:
        return self.folder / "replayed.json"

    @property
    def depths(self) -> Path:
        return self.folder / "depths.json"

    @property
    def choosing(self) -> Path:
        """Its score on the choosing prompts. All other files are about the verdict prompts."""
        return self.folder / "choosing.json"

    @property
    def served(self) -> Path:
        return self.folder / "served.json"

    def figures(self) -> dict[str, Any] | None:
        """The stored figures. None until the draft has been replayed."""
        figures = read_if_whole(self.replayed)
        if figures is None:
            return None
        if served := read_if_whole(self.served):
            figures["served"] = served
        return with_later_figures(figures)
