"""General prompts that join the training samples, so that a fine-tuned draft forgets less.

They come after the user's rows and on top of them. So the user's samples, the held-out ones among them, are
the same with any share, and their answers and shards are used again.
"""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from eagle3pipe.data.chat import Chat
from eagle3pipe.data.convert import prompt_converter
from eagle3pipe.data.inputs import GENERAL_PATH, pinned_commit
from eagle3pipe.data.sessions import fates_of
from eagle3pipe.data.shuffle import drawn
from eagle3pipe.data.sources import read_source
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.store.samples import SampleWriter
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.units import counted

log = logging.getLogger(__name__)


def add_general(
    writer: SampleWriter, data: DataSettings, chat: Chat, is_held_out: Callable[[str], bool], run_dir: Path
) -> None:
    """Add general prompts to the user's samples, which `writer` must already hold."""
    source, counts = data.general, writer.counts
    if source is None or not (wanted := data.general_samples(counts["samples"] - counts["held_out"])):
        return
    before, rejection, usable = dict(counts), "", False
    converter = prompt_converter(source, data, chat)
    rows = read_source(source, pinned_commit(source, run_dir, GENERAL_PATH), GENERAL_PATH)

    def lacking() -> int:
        return wanted - counts["samples"] + before["samples"]

    tasks = ((0, row) for row in drawn(rows, wanted, run_dir, "shuffle general"))
    with closing(fates_of(converter, tasks, run_dir, lacking, 1, "read general")) as fates:
        for fate in fates:
            row = fate.row
            if fate.rejection:
                rejection = rejection or f" {row.file}:{row.number}: {fate.rejection.detail}."
            for packed in fate.samples:  # a prompt to be answered is one sample
                usable = True
                if not is_held_out(packed.prompt):
                    writer.add(packed, row.file, row.number, False)
            if not lacking():
                break
    name = f"{GENERAL_PATH}={source.path}" if source.path else "The bundled set"
    if not usable:
        raise Refusal(
            f"{name} gives no general prompt.{rejection}",
            f"Set {GENERAL_PATH} to other prompts, or data.general_share=0 to train without any.",
        )
    counts["general"], counts["duplicates"] = counts["samples"] - before["samples"], before["duplicates"]
    if counts["general"] < wanted:
        log.warning(
            "%s gives only %d of the %s that data.general_share=%g asks for. For more, "
            "set %s to a larger dataset.",
            *(name, counts["general"], counted(wanted, "general prompt"), data.general_share, GENERAL_PATH),
        )
