"""The job under examination, and the facts that several checks share."""

from dataclasses import dataclass
from functools import cached_property

from eagle3pipe.settings import Settings, StageName
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import resolve_target


@dataclass
class Case:
    settings: Settings
    remaining: frozenset[StageName]

    @cached_property
    def target(self) -> Target:
        return resolve_target(self.settings.model, self.settings.run_dir)

    def will(self, *stages: StageName) -> bool:
        return not self.remaining.isdisjoint(stages)
