"""Samples in the terminal, with what the draft learns from highlighted."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

from rich.console import Console
from rich.text import Text

from eagle3pipe.data.chat.encoding import Chat
from eagle3pipe.samples import Sample
from eagle3pipe.system.redaction import printable
from eagle3pipe.system.units import counted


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
