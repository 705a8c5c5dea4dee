"""`eagle3pipe verify`: read every shard of a run folder."""

from contextlib import ExitStack
from pathlib import Path

from eagle3pipe.store.record import RunRecord, hold
from eagle3pipe.store.shards import REDO_ASKED, ShardStore
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.progress import track


def verify_shards(folder: Path) -> tuple[int, dict[Path, str]]:
    """Return how many shards there are, and what is wrong with each damaged one.

    What it finds is recorded for the next run, unless the folder is in use or read-only.
    """
    RunRecord.load(folder)
    damaged: dict[Path, str] = {}
    with ExitStack() as stack:
        try:
            stack.enter_context(hold(folder, patience=0))
            may_record = True
        except (Refusal, OSError):
            may_record = False
        stores = [ShardStore.open(path.parent) for path in sorted(folder.glob("shards/*/store.json"))]
        shards = [(store, shard) for store in stores for shard in store.shards() if shard.state != "retired"]
        with track("verify", len(shards), "shards") as progress:
            for store, shard in shards:
                if may_record and shard.damage != REDO_ASKED:  # such a shard stays due, although it is whole
                    damage = store.check(shard).damage
                else:
                    damage = store.damage(shard)
                if damage and store.shard(shard.name).state != "retired":  # a running pipeline retires shards
                    damaged[store.path(shard.name)] = damage
                progress.advance()
    return len(shards), damaged
