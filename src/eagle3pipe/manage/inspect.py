"""`eagle3pipe inspect`: a run folder's samples as they are trained on."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from rich.console import Console
from rich.text import Text

from eagle3pipe.data.chat.encoding import Chat, load_chat
from eagle3pipe.samples import Sample
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.answers import Answers
from eagle3pipe.store.manifest import read_manifest
from eagle3pipe.store.migrate import unrecorded_manifest
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.redaction import printable
from eagle3pipe.system.units import counted
from eagle3pipe.target.resolve import stored_target


def _prepared(record: RunRecord, role: str) -> Path:
    if record.artifact("samples") is None or (path := record.artifact(role)) is None:
        raise Refusal(
            f"{record.folder} has no prepared samples of a training yet.",
            "Run `eagle3pipe train` with until=prepare first.",
        )
    return path


def chat_of(record: RunRecord) -> Chat:
    target = stored_target(_prepared(record, "target"))
    samples = _prepared(record, "samples")
    manifest = read_manifest(samples) or unrecorded_manifest(samples, record)
    if not manifest.command.settings:
        raise Refusal(f"{record.folder} has lost its settings.", "Repeat the run's command.")
    return load_chat(ModelSettings(**manifest.command.settings["model"]), target)


def answered_samples(record: RunRecord) -> Iterator[Sample]:
    """The prepared samples in input order, with the target's answers where it has given them."""
    training, evaluation = record.artifact("answers"), record.artifact("evaluation_answers")
    for sample in SampleSet(_prepared(record, "samples")):
        path = evaluation if sample.held_out else training
        answer = Answers(path).get(sample.id) if path and sample.generate else None
        if answer is None:
            yield sample
            continue
        for number, tokens in enumerate(answer.sequences):
            piece_id = f"{sample.id}.{number}" if number else sample.id
            yield replace(
                sample, id=piece_id, input_ids=tokens.input_ids, loss_mask=tokens.loss_mask, generate=False
            )


def show_samples(samples: Iterable[Sample], chat: Chat, console: Console) -> None:
    """Where there is no colour, as in a pipe, supervised text stands between ⟦ and ⟧."""
    coloured = console.color_system is not None and not console.no_color
    for sample in samples:
        side = "held out" if sample.held_out else "training"
        state = "the target writes the answer" if sample.generate else f"{sum(sample.loss_mask)} supervised"
        length = counted(len(sample.input_ids), "token")
        title = f"{sample.source}:{sample.row}  {sample.id}  {side}, {length}, {state}"
        text = Text()
        for supervised, run in groupby(zip(sample.loss_mask, sample.input_ids, strict=True), itemgetter(0)):
            piece = printable(chat.decode([token for _, token in run]))
            if supervised:
                text.append(piece if coloured else f"⟦{piece}⟧", "black on green")
            else:
                text.append(piece)
        console.print(Text(printable(title), "bold"), text, Text(), sep="\n", soft_wrap=True)
