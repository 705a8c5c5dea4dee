"""A set of samples with the places where its answers and states go."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from eagle3pipe.samples import Sample, Tokens, Turn, supervised_spans, turns_of
from eagle3pipe.store.answers import Answer, Answers, CutOff, are_generated
from eagle3pipe.store.ids import Mask, SampleIds
from eagle3pipe.store.ledger import READY, RETIRED, Index
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import SHARD_FILE, Shard, ShardStore
from eagle3pipe.system.errors import Damaged
from eagle3pipe.system.files import read_if_whole, write_json
from eagle3pipe.system.progress import track

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    """How the target generates answers, and how long they may be."""

    max_length: int
    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def room_after(self, prompt: list[int]) -> int:
        return min(self.max_new_tokens, self.max_length - len(prompt))

    def limit_met_by(self, answer: list[int]) -> CutOff:
        """The limit that cut off an answer which did not end by itself."""
        return CutOff.AT_MAX_NEW_TOKENS if len(answer) >= self.max_new_tokens else CutOff.AT_MAX_LENGTH


@contextmanager
def _dropped_if_damaged(other_limits: dict[int, Answers], limit: int) -> Iterator[None]:
    try:
        yield
    except Damaged as damaged:
        log.warning("%s So the answers of data.max_length=%d are not used.", damaged.cause, limit)
        del other_limits[limit]


class Split:
    """Samples with their answers and shards. A run has two: for training, and held out for evaluation."""

    def __init__(
        self,
        samples: SampleSet,
        held_out: bool,
        sampling: Sampling,
        answers: Answers,
        store: ShardStore,
        find_other_limits: Callable[[], dict[int, Path]] = dict,
    ) -> None:
        self.samples = samples
        self.held_out = held_out
        self.sampling = sampling
        self.answers = answers
        self.store = store
        self._find_other_limits = find_other_limits
        self.index = Index(samples, held_out, store)

    @property
    def ids(self) -> SampleIds:
        return self.index.ids

    def label(self, work: str) -> str:
        """The name of a progress bar. Bars of one name replace each other, so the two splits' differ."""
        return f"{work} prompts" if self.held_out else work

    @cached_property
    def generated(self) -> Mask:
        """The samples that the target is to answer."""
        if not are_generated(self.store.about.get("inputs", {})):
            return np.zeros(len(self.ids), np.bool_)
        return self.ids.among(self.samples.generated_ids())

    def known_tokens(self, sample: Sample) -> list[Tokens] | None:
        """The sample's sequences with their answers. None while those remain to be generated."""
        if not sample.generate:
            return [Tokens(sample.input_ids, sample.loss_mask)]
        answer = self.answers.get(sample.id) or self._answer_under_another_limit(sample.id)
        return answer.sequences if answer else None

    @cached_property
    def other_limits(self) -> dict[int, Answers]:
        """Answers that were generated with the same settings except data.max_length, by that limit."""
        found = {limit: Answers(path) for limit, path in self._find_other_limits().items()}
        for limit, answers in list(found.items()):
            with _dropped_if_damaged(found, limit):
                answers.unverified_servers()  # these two are read only to find damage now
                answers.refuted()
        return found

    def take_over_answer(self, sample: Sample) -> None:
        """Copy an answer from another limit's file into ours, so that its shard can be rebuilt from ours."""
        answer = self._answer_under_another_limit(sample.id) if sample.generate else None
        if answer and not self.answers.get(sample.id):
            others = self.other_limits.values()
            servers = {server for each in others for server in each.unverified_servers_of(sample.id)}
            self.answers.add(sample.id, answer, servers)

    def _answer_under_another_limit(self, sample_id: str) -> Answer | None:
        """An answer from another data.max_length that would have been the same under ours."""
        own = self.sampling.max_length
        for limit, answers in list(self.other_limits.items()):
            answer = None
            with _dropped_if_damaged(self.other_limits, limit):
                answer = answers.get(sample_id)
            if answer is None or any(len(each.input_ids) > own for each in answer.sequences):
                continue
            if answer.cut_off == CutOff.BY_LENGTH:
                answer = replace(answer, cut_off=self.limit_met_by(answer.sequences[-1]) or CutOff.NO_ROOM)
            if limit > own or answer.cut_off in (CutOff.NO, CutOff.AT_MAX_NEW_TOKENS, CutOff.BY_TEMPLATE):
                return answer
        return None

    def limit_met_by(self, tokens: Tokens) -> CutOff:
        """The limit that cut off the last answer in these tokens, if it lacks a stop token."""
        if tokens.input_ids[-1] in self.samples.stop_token_ids:
            return CutOff.NO
        start, _ = supervised_spans(tokens.loss_mask)[-1]
        return self.sampling.limit_met_by(tokens.input_ids[start:])

    @cached_property
    def choosing(self) -> Mask:
        """The prompts that choose among weights and drafts. The others give the verdict."""
        return self.ids.among(self.samples.choosing())

    def turns(self) -> Iterator[Turn]:
        """Each prompt but the choosing ones with its answer, in order, from the shards. No state is read."""
        ids = self.ids[self.usable() & ~self.choosing]
        located = self.store.locate(ids)
        tokens: dict[str, list[Tokens]] = {}  # of the shard that was read last
        for sample_id in filter(located.get, ids):
            if sample_id not in tokens:
                tokens = self.store.reader(located[sample_id][0].shard).tokens()
            for sequence in tokens[sample_id]:
                yield from turns_of(sequence)

    def set_aside(self) -> dict[str, str]:
        """The samples that the engine always failed on, each with the reason."""
        return dict((read_if_whole(self.store.set_aside_path) or {}).get("samples", {}))

    def record_set_aside(self, samples: dict[str, str]) -> None:
        self.store.create()
        write_json(self.store.set_aside_path, {"samples": samples})

    def usable(self) -> Mask:
        return ~self.ids.among(self.set_aside())

    def usable_ids(self) -> SampleIds:
        return self.ids[self.usable()]

    def check_shards(self, thorough: bool = False) -> None:
        """Notice shards that were changed or lost, and sweep up after a killed run.

        Only files of another size or time are read, such as those of a copied folder, unless `thorough`.
        """
        self._repair_records()
        ledger = self.index.ledger()
        doubtful = np.flatnonzero(ledger.where(READY)).tolist()
        if not thorough:
            found = self.store.stamps(doubtful, SHARD_FILE)
            recorded = ledger.shards[["size", "checked_mtime"]][doubtful].tolist()
            doubtful = [n for n, now, then in zip(doubtful, found, recorded, strict=True) if now != then]
        if doubtful:
            with track(self.label("verify"), len(doubtful), "shards") as progress:
                for number in doubtful:
                    self.store.check(self.store.shard(number))
                    progress.advance()
        self.store.sweep(np.flatnonzero(ledger.where(RETIRED)).tolist())
        self.index.save()

    def _repair_records(self) -> None:
        """Give a whole shard its record back, unless its samples have been extracted again meanwhile."""
        store = self.store
        if store.folder.exists():
            store.create()
        try:
            ledger = self.index.ledger(careful=True)
        except Damaged:
            store.drop_damaged_records()
            ledger = self.index.ledger(careful=True)
        free = None
        for shard in store.unrecorded():
            if free is None:
                free = ledger.unrecorded(np.ones(len(self.ids), np.bool_))
            places = self.ids.places(shard.sample_ids)
            places = places[places >= 0]
            if free[places].all() and self._has_the_known_tokens(shard):
                log.warning("%s had no whole record, and has been given a new one.", store.path(shard.name))
                store.record(shard)
                free[places] = False

    def _has_the_known_tokens(self, shard: Shard) -> bool:
        for sample_id, found in self.store.reader(shard).tokens().items():
            with suppress(KeyError, Damaged):  # it has left the data, or the answers are lost too
                sample = self.samples.get(sample_id)
                settled = not sample.generate or self.answers.get(sample_id)
                if settled and self.known_tokens(sample) != found:
                    return False
        return True


def with_own_answers(splits: list[Split]) -> list[Split]:
    """One split for each file of answers, the evaluation prompts first.

    Splits that differ only in their layers share a file.
    """
    first: dict[Path, Split] = {}
    for split in sorted(splits, key=lambda each: not each.held_out):
        first.setdefault(split.answers.path, split)
    return list(first.values())


def answer_files(splits: list[Split]) -> list[tuple[Split, Answers]]:
    """Every file that the splits may take answers from, each with a split of the same sampling."""
    own = with_own_answers(splits)
    return [(split, answers) for split in own for answers in (split.answers, *split.other_limits.values())]


def unanswered(split: Split) -> SampleIds:
    """The samples that lack an answer. Some of them may have one under another data.max_length."""
    ledger = split.index.ledger()
    waiting = split.usable() & ~ledger.held_by(ledger.where(READY))
    if waiting.any():  # the next two steps each read a whole table
        waiting &= ~split.ids.among(split.answers.ids())
        waiting &= ~split.ids.among(split.answers.left_to_the_engine())
    if waiting.any():
        waiting &= split.generated
    return split.ids[waiting]


def lack_answers(splits: list[Split]) -> bool:
    """Whether any sample still waits for a plain server to write its answer."""
    return any(
        split.known_tokens(split.samples.get(each)) is None
        for split in with_own_answers(splits)
        for each in unanswered(split)
    )
