"""What the first rows give, for preflight."""

import math
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

from eagle3pipe.data.chat import load_chat
from eagle3pipe.data.convert import data_converter, prompt_converter
from eagle3pipe.data.hold_out import HoldOut
from eagle3pipe.data.sessions import fates_of
from eagle3pipe.data.sources import estimate_rows, interleave, read_source
from eagle3pipe.data.tally import Tally
from eagle3pipe.samples import Sample
from eagle3pipe.settings.data import DataSettings, Source
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.store.samples import unpack
from eagle3pipe.target.facts import Target


@dataclass(frozen=True)
class Preview:
    rows: int  # that were read
    samples: list[Sample]
    tally: Tally
    mean_prompt_tokens: float  # unsupervised ones; with `generate`, those of the first prompt
    mean_supervised_tokens: float  # 0 with `generate`
    estimated_rows: int | None  # in the whole source, whatever data.max_samples says


def preview(
    data: DataSettings, model: ModelSettings, target: Target, rows: int, prompts: Source | None = None
) -> Preview:
    """What the first rows give: of the data, or else of these evaluation `prompts`. Nothing is written."""
    chat, sources, limit = load_chat(model, target), data.sources, data.max_samples
    converter, setting = data_converter(data, chat), "data.path"
    weights = [entry.weight for entry in data.mix]
    if prompts:
        sources, limit = [prompts], None
        converter, weights, setting = prompt_converter(prompts, data, chat), [], "evaluate.path"
    streams = [read_source(source, None, setting) for source in sources]
    samples: dict[str, Sample] = {}
    tally, split, held = Tally(data.max_rejected), HoldOut(data), 0

    def lacking() -> float:
        return (limit or math.inf) - len(samples)

    first = islice(interleave(streams, weights or [1]), rows)
    with closing(fates_of(converter, first, None, lacking, data.max_rejected, "preview")) as fates:
        for fate in fates:
            tally.add(fate)
            for packed in fate.samples:
                if packed.id not in samples:
                    side = split.holds_out(fate.side, held)
                    samples[packed.id] = unpack(packed, fate.row.file, fate.row.number, side)
                    held += side
            if lacking() <= 0:
                break
    kept = list(samples.values())[:limit]
    supervised = sum(sum(sample.loss_mask) for sample in kept)
    unsupervised = sum(len(sample.input_ids) for sample in kept) - supervised
    estimates = [estimate_rows(source, setting) for source in sources]
    total = None if None in estimates else sum(filter(None, estimates))
    count = max(len(kept), 1)
    return Preview(tally.patience.rows, kept, tally, unsupervised / count, supervised / count, total)
