"""Prepared samples on disk: one SQLite table, which deduplicates and finds millions in bounded memory."""

import sqlite3
import threading
from array import array
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from eagle3pipe.samples import Sample
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.tables import copy_without
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import atomic, has_content, read_if_whole, read_json, write_json

_TABLE = "samples.sqlite"
_SUMMARY = "summary.json"
REJECTED = "rejected.jsonl"
_COLUMNS = "id, source, row, held_out, input_ids, loss_mask, generate, conversation"
_LATER_TABLES = (  # which the sets of earlier releases may lack
    "CREATE TABLE {0}.labels (id PRIMARY KEY, label);"
    "CREATE TABLE {0}.choosing (id PRIMARY KEY);"
    "CREATE TABLE {0}.origins (id, session, opening, openings, row_digest, day);"
)


@dataclass(frozen=True)
class Packed:
    """A sample's content as it is stored."""

    id: str
    input_ids: bytes  # uint32
    loss_mask: bytes
    generate: bool
    conversation: str | None
    truncated: bool
    label: str | None = None  # from its row's `source` or `category` column


@dataclass(frozen=True)
class Origin:
    """The session and the row that a sample comes from. `data/sides.py` makes the digests."""

    session: int  # its key
    opening: int  # the shortest of the session's openings that sets it apart
    openings: list[int]  # all that the session may be known by among other requests
    row_digest: str | None = None  # unless the row is of the hub or bundled
    day: str | None = None  # as YYYY-MM-DD
    repeated_in: Sequence[str] = ()  # the digests of other rows that give the same sample


def prompt_digest(ids: list[int]) -> str:
    return xxhash.xxh3_64_hexdigest(array("I", ids).tobytes())


def pack(
    ids: list[int], mask: list[int] | None, conversation: str | None = None, truncated: bool = False
) -> Packed:
    """Without a mask, `ids` is a prompt that the target is still to answer."""
    tokens = array("I", ids).tobytes()
    flags = bytes(len(ids) if mask is None else mask)
    head = f"{len(ids)} {mask is None} {conversation or ''}".encode()
    identifier = xxhash.xxh3_128_hexdigest(head + tokens + flags)
    return Packed(identifier, tokens, flags, mask is None, conversation, truncated)


def unpack(packed: Packed, source: str, row: int, held_out: bool) -> Sample:
    content = (packed.input_ids, packed.loss_mask, packed.generate, packed.conversation)
    return _sample((packed.id, source, row, held_out, *content))


def _sample(record: tuple[Any, ...]) -> Sample:
    identifier, source, row, held_out, ids, mask, generate, conversation = record
    input_ids = array("I", ids).tolist()
    return Sample(
        identifier, source, row, bool(held_out), input_ids, list(mask), bool(generate), conversation
    )


class SampleWriter:
    """Fills a new folder. The caller makes it atomic, so SQLite keeps no journal."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder = folder
        self._database = sqlite3.connect(folder / _TABLE)
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536;"
            f"CREATE TABLE samples (session, {_COLUMNS}, UNIQUE (id));"
        )
        self._database.executescript(_LATER_TABLES.format("main"))
        self.counts = dict.fromkeys(
            ("samples", "held_out", "duplicates", "tokens", "supervised_tokens", "truncated"), 0
        )

    def add(
        self, packed: Packed, source: str, row: int, held_out: bool, origin: Origin | None = None
    ) -> bool:
        """Returns whether it is new."""
        content = (packed.input_ids, packed.loss_mask, packed.generate, packed.conversation)
        added = self._database.execute(
            "INSERT OR IGNORE INTO samples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (origin and origin.session, packed.id, source, row, held_out, *content),
        ).rowcount
        if origin:
            digests = origin.session, origin.opening, array("Q", origin.openings).tobytes()
            rows = [origin.row_digest, *origin.repeated_in] if origin.row_digest else [None]
            lines = [(packed.id, *digests, row, origin.day) for row in rows]
            self._database.executemany("INSERT INTO origins VALUES (?, ?, ?, ?, ?, ?)", lines)
        if not added:
            self.counts["duplicates"] += 1
            return False
        if packed.label:
            self._database.execute("INSERT INTO labels VALUES (?, ?)", (packed.id, packed.label))
        self.counts["samples"] += 1
        self.counts["held_out"] += held_out
        self.counts["tokens"] += len(packed.loss_mask)
        self.counts["supervised_tokens"] += packed.loss_mask.count(1)
        self.counts["truncated"] += packed.truncated
        return True

    def add_choosing(self, prompt: Packed, source: str, row: int, origin: Origin | None) -> None:
        if self.add(prompt, source, row, True, origin):
            self._database.execute("INSERT INTO choosing VALUES (?)", [prompt.id])
            self.counts["choosing"] = self.counts.get("choosing", 0) + 1

    def fill_both_sides(self) -> None:
        """If all of several sessions are on one side, move the one whose key is nearest to the other."""
        if 0 < self.counts["held_out"] < self.counts["samples"]:
            return
        lowest, highest = self._database.execute("SELECT min(session), max(session) FROM samples").fetchone()
        if self.counts["held_out"]:
            self._database.execute("UPDATE samples SET held_out = 0 WHERE session = ?", [highest])
        elif lowest != highest:
            self._database.execute("UPDATE samples SET held_out = 1 WHERE session = ?", [lowest])
        query = "SELECT count(*) FROM samples WHERE held_out"
        (self.counts["held_out"],) = self._database.execute(query).fetchone()

    def held_out_openings(self) -> set[int]:
        query = "SELECT opening FROM origins JOIN samples USING (id) WHERE held_out"
        return {opening for (opening,) in self._database.execute(query)}

    def finish(self, facts: dict[str, Any]) -> None:
        self._database.execute("CREATE INDEX sides ON samples (held_out, id)")
        self._database.execute("DELETE FROM labels WHERE id NOT IN (SELECT id FROM samples WHERE held_out)")
        self._database.commit()
        write_json(self._folder / _SUMMARY, facts)

    def close(self) -> None:
        self._database.close()


class SampleSet:
    """A folder of prepared samples, which any thread may read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        facts = read_json(folder / _SUMMARY)
        self.summary: dict[str, Any] = facts["summary"]
        self.first_rejections: dict[str, str] = facts["first_rejections"]  # where, by reason and by loss
        self.stop_token_ids: list[int] = facts["stop_token_ids"]
        self.tokenizer_probe: tuple[str, list[int]] = tuple(facts["tokenizer_probe"])
        # Each local source that was read: its settings as `source`, with an absolute path, its `digest`, and
        # the `mounts` that its files lay on.
        self.local_sources: list[dict[str, Any]] | None = facts.get("local_sources")
        self.rejected_path = folder / REJECTED
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None

    @staticmethod
    def exists(folder: Path) -> bool:
        """Whether it holds all that its name promises. One that `erase` has pruned does not."""
        return SampleSet.is_readable(folder) and not read_json(folder / _SUMMARY).get("pruned")

    @staticmethod
    def is_readable(folder: Path) -> bool:
        return has_content(folder / _TABLE) and read_if_whole(folder / _SUMMARY) is not None

    def update_facts(self, **facts: Any) -> None:
        write_json(self.folder / _SUMMARY, read_json(self.folder / _SUMMARY) | facts)

    def erase(self, sample_ids: Collection[str]) -> None:
        """Take out these samples, and all quotes of rejected rows and unread fields."""
        self.update_facts(pruned=True, first_rejections={}, summary=self.summary | {"losses": {}})
        self.rejected_path.write_bytes(b"")
        with atomic(self.folder / _TABLE) as temporary:
            copy_without(self.folder / _TABLE, temporary, "id", sample_ids)

    def _select(self, query: str, *values: object) -> list[Any]:
        path = self.folder.absolute() / _TABLE
        with self._lock:
            try:
                if self._database is None:  # immutable: no file locks, which fail on some network drives
                    address = f"{path.as_uri()}?mode=ro&immutable=1"
                    self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
                    # SQLite looks there for a table that the file lacks.
                    self._database.executescript(
                        "ATTACH ':memory:' AS empty;" + _LATER_TABLES.format("empty")
                    )
                return self._database.execute(query, values).fetchall()
            except sqlite3.DatabaseError as error:
                raise Refusal(f"{path} is damaged ({error}).", "Make it again with redo=prepare.") from error

    def __len__(self) -> int:
        return int(self.summary["samples"])

    def __iter__(self) -> Iterator[Sample]:
        query = f"SELECT rowid, {_COLUMNS} FROM samples WHERE rowid > ? ORDER BY rowid LIMIT 256"
        last = 0
        while page := self._select(query, last):
            last = page[-1][0]
            yield from (_sample(record[1:]) for record in page)

    def get(self, id: str) -> Sample:
        for record in self._select(f"SELECT {_COLUMNS} FROM samples WHERE id = ?", id):
            return _sample(record)
        raise KeyError(id)

    def __contains__(self, id: str) -> bool:
        return bool(self._select("SELECT 1 FROM samples WHERE id = ?", id))

    def ids(self, held_out: bool) -> list[str]:
        """The ids of one side of the split, in input order."""
        rows = self._select("SELECT id FROM samples WHERE held_out = ? ORDER BY rowid", held_out)
        return [id for (id,) in rows]

    def labels(self) -> dict[str, str]:
        """The label of each held-out sample that has one."""
        return dict(self._select("SELECT id, label FROM labels"))

    def choosing(self) -> set[str]:
        """The prompts that choose among weights and drafts. The others give the verdict."""
        return {id for (id,) in self._select("SELECT id FROM choosing")}

    def days(self) -> dict[str, str]:
        """The day of each held-out sample whose row has a time."""
        return {id: origin.day for id, origin in self.held_out_origins().items() if origin.day}

    def held_out_origins(self) -> dict[str, Origin]:
        """Empty for a set of an earlier release."""
        query = "SELECT * FROM origins WHERE id IN (SELECT id FROM samples WHERE held_out = 1)"
        origins: dict[str, Origin] = {}
        for id, session, opening, openings, row_digest, day in self._select(f"{query} ORDER BY rowid"):
            if id in origins:
                origins[id] = replace(origins[id], repeated_in=(*origins[id].repeated_in, row_digest))
            else:
                origins[id] = Origin(session, opening, array("Q", openings).tolist(), row_digest, day)
        return origins

    def trained_openings(self) -> set[int]:
        """Those of the training samples' sessions. Empty for a set of an earlier release."""
        query = "SELECT openings FROM origins WHERE id NOT IN (SELECT id FROM samples WHERE held_out = 1)"
        return set(array("Q", b"".join(openings for (openings,) in self._select(query))))

    def origins(self) -> list[tuple[str, str | None]]:
        """Each sample's id with the digest of each row that gave it. Rows of the hub have none."""
        return self._select("SELECT id, row_digest FROM origins")

    def all_ids(self) -> list[str]:
        return [id for (id,) in self._select("SELECT id FROM samples")]

    def untraced(self) -> list[tuple[str, str]]:
        """The id and the file's name of each sample whose row an earlier release did not record.

        Prompts that were made of such samples count too, and cannot be told from those of the hub.
        """
        query = "SELECT id, source FROM samples"
        if self.local_sources is not None:
            query += " WHERE held_out = 1 AND id IN (SELECT id FROM origins WHERE row_digest IS NULL)"
        return self._select(query)

    def sources(self) -> dict[str, str]:
        """A source for each held-out sample: its label, else its file's name, or its path if names clash."""
        files = dict(self._select("SELECT id, source FROM samples WHERE held_out = 1"))
        names = Counter(Path(file).name for file in set(files.values()))
        short = {id: Path(file).name for id, file in files.items() if names[Path(file).name] == 1}
        return files | short | self.labels()

    def training_ids(self) -> SampleIds:
        """The training samples' ids, sorted. Only SQLite's indexes are read, and no tokens."""
        every = self._paged("SELECT id, id FROM samples WHERE id > ? ORDER BY id", "")
        return every[~every.among(self.ids(held_out=True))]

    def generated_ids(self) -> SampleIds:
        """The ids of the samples that the target is to answer. The whole table is read."""
        return self._paged("SELECT id, rowid FROM samples WHERE rowid > ? AND generate ORDER BY rowid", 0)

    def _paged(self, query: str, last: object) -> SampleIds:
        """Run a query in pages. It must select an id and the key after which the next page starts."""
        joined = bytearray()
        while page := self._select(f"{query} LIMIT 65536", last):
            joined += bytes.fromhex("".join(id for id, _ in page))
            last = page[-1][1]
        return SampleIds.of_bytes(joined)

    @property
    def stamp(self) -> tuple[int, int]:
        """Changes when the samples are prepared again."""
        status = (self.folder / _TABLE).stat()
        return status.st_size, status.st_mtime_ns
