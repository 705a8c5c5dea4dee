"""Records of rounds that were emptied or deleted.

Planning a begun round anew could train on samples twice, so its record must come back from the checkpoint.
"""

import logging

from eagle3pipe.pipeline.rounds import Rounds
from eagle3pipe.store.checkpoints import Cursor, read_position, restore_round
from eagle3pipe.store.rounds import round_is_whole, round_path
from eagle3pipe.system.errors import Damaged, Refusal

log = logging.getLogger(__name__)


def recover_rounds(rounds: Rounds) -> None:
    """Restore the records that the scheduler needs, or refuse."""
    folder = rounds.folder
    cursor = read_position(folder)
    if _can_schedule(rounds, cursor):
        return
    count = rounds.count(cursor)
    lost = [index for index in range(count) if not round_is_whole(folder, index)]
    for index in lost:
        if index >= cursor.rounds_begun:  # nothing has come of it, so the scheduler plans it anew
            for later in reversed(range(index, count)):
                round_path(folder, later).unlink(missing_ok=True)
        elif restore_round(folder, index):
            log.warning("%s was lost, and is restored from the checkpoint.", round_path(folder, index))
    if not _can_schedule(rounds, cursor):
        newest = max(index for index in range(cursor.rounds_begun) if not round_is_whole(folder, index))
        raise Refusal(
            f"{round_path(folder, newest)} is lost, and the checkpoint has no copy of it. Going on could "
            "train on some samples twice, and on others never.",
            "Restore that file, or add redo=train to train anew on the same answers.",
        )


def _can_schedule(rounds: Rounds, cursor: Cursor) -> bool:
    try:
        rounds.latest(cursor)
    except Damaged:
        return False
    return True
