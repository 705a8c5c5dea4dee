"""The servers that `eagle3pipe export` writes for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from eagle3pipe.drafts.eagle3.kinds import kind_reading
from eagle3pipe.drafts.io.card import Facts
from eagle3pipe.drafts.io.copies import Contents, for_vllm
from eagle3pipe.drafts.io.given import GivenDraft
from eagle3pipe.drafts.io.sglang import SGLANG_VERSION, for_sglang
from eagle3pipe.engine.serve_commands import serve_command, sglang_command
from eagle3pipe.settings import Settings
from eagle3pipe.target.facts import Target

_OLDEST_RUN = "0.32.0"


@dataclass(frozen=True)
class ExportFormat(ABC):
    """What one server needs of a draft."""

    draft: GivenDraft
    target: Target
    server: ClassVar[str]

    @abstractmethod
    def contents(self) -> Contents: ...

    @abstractmethod
    def command(self, settings: Settings, folder: Path) -> str: ...

    @abstractmethod
    def facts(self) -> Facts: ...

    def library(self) -> str | None:
        """The library that loads the export, for the card's `library_name`."""
        return None


class VllmFormat(ExportFormat):
    server = "vLLM"

    def contents(self) -> Contents:
        return for_vllm(self.draft, self.target)

    def command(self, settings: Settings, folder: Path) -> str:
        kind, shape = kind_reading(self.draft.config), self.draft.shape(self.target)
        return serve_command(settings, self.target, kind.speculation(shape, folder, self.target))

    def facts(self) -> Facts:
        oldest = kind_reading(self.draft.config).oldest_vllm(self.draft.shape(self.target))
        return {"oldest vLLM": f"{oldest}, judged by vLLM's source code; the oldest tested is {_OLDEST_RUN}"}

    def library(self) -> str | None:
        library = kind_reading(self.draft.config).library
        return library if f"{library}_config" in self.draft.config else None


class SglangFormat(ExportFormat):
    server = "SGLang"

    def contents(self) -> Contents:
        return for_sglang(self.draft, self.target)

    def command(self, settings: Settings, folder: Path) -> str:
        shape = self.draft.shape(self.target)
        return sglang_command(settings, self.target, folder, shape.uses_mla, shape.window)

    def facts(self) -> Facts:
        return {"SGLang": f"{SGLANG_VERSION}, tested with its draft classes; its server has not been run"}


EXPORT_FORMATS: dict[str, type[ExportFormat]] = {"vllm": VllmFormat, "sglang": SglangFormat}
