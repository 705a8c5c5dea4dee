"""Which session a request belongs to. The session's key decides whether it is trained on or held out.

A session is known by its id, or else by its opening: what the user said before the first answer. The key is a
hash of that, so it is the same in any file and any run folder, and when the session goes on.

Only what very many requests share cannot name a session: the examples of a few-shot prompt, or the id of a
whole project. Then what follows it decides.
"""

import sqlite3
import string
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, islice, pairwise

import xxhash

from eagle3pipe.data.chat.encoding import Chat
from eagle3pipe.data.parsing.messages import Message
from eagle3pipe.store.samples import Origin

KEYS = 2**63  # keys lie evenly below this
_GREETINGS = ("hi", "hello", "hey", "hi there", "hello there", "good morning", "test", "warmup", "你好")
_MAX_TURNS = 32
_MAX_CONTINUATIONS = 32  # of an opening that still names one session
_MAX_OPENINGS = 200  # under an id that still does: an agent summarises its history, and asks side questions
_SHORTEST_UNIQUE_ID = 8  # characters; a shorter one is a counter, which other data has too
_SHORTEST_RAW_PREFIX = 16  # tokens


def digest(*values: object) -> int:
    """Return a hash of the values, as an integer that SQLite can hold."""
    return xxhash.xxh3_64_intdigest(repr(values).encode()) >> 1


@dataclass(frozen=True)
class Clues:
    """What one request tells of its session."""

    session_id: int | None
    is_id_unique: bool
    openings: list[int]  # digests up to each of the user's turns; then with the system text, and the id


def _clues(turns: list[str], system: str, session_id: str | None) -> Clues:
    turns = [" ".join(turn.casefold().split()) for turn in turns]
    while len(turns) > 1 and turns[0].strip(string.punctuation + "!。") in _GREETINGS:
        del turns[0]
    _, *openings = accumulate([*turns, system, session_id], digest, initial=0)
    if not session_id:
        return Clues(None, False, openings)
    return Clues(digest(None, session_id), len(session_id) >= _SHORTEST_UNIQUE_ID, openings)


def clues_in_text(messages: list[Message], session_id: str | None) -> Clues:
    first = [message["role"] for message in messages].index("user")
    said = (message for message in messages[first:] if message["role"] != "system")
    runs = groupby(said, key=lambda message: message["role"] == "assistant")
    turns = (" ".join(message["content"] for message in run) for is_answer, run in runs if not is_answer)
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    return _clues(list(islice(turns, _MAX_TURNS)), system, session_id)


def clues_in_tokens(ids: Sequence[int], chat: Chat, session_id: str | None = None) -> Clues:
    """A chat has the same opening as in text. Any other prompt is known by its first tokens."""
    turns = list(islice(_user_turns(array("I", ids), chat), _MAX_TURNS))
    if not turns:
        ends = [_SHORTEST_RAW_PREFIX << power for power in range(len(ids).bit_length())]
        turns = [str(list(ids[start:stop])) for start, stop in pairwise([0, *ends]) if start < len(ids)]
    return _clues(turns, "", session_id)


def _user_turns(ids: "array[int]", chat: Chat) -> Iterator[str]:
    """Yield what the user said before each answer."""
    before, after = (array("I", marker).tobytes() for marker in chat.around_user_text)
    between_messages = chat.decode(chat.around_user_text[0])
    rest = ids.tobytes()
    while before and after and before in rest:
        turn, _, rest = rest.partition(before)[2].partition(after)
        messages = chat.decode(array("I", turn).tolist()).split(between_messages)
        yield " ".join(message.strip().removesuffix(chat.template.end_of_turn) for message in messages)


class Sessions:
    """Add the clues of all requests, and then ask for the session of each."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # a temporary file
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -65536;"
            "CREATE TABLE follows (earlier, later, PRIMARY KEY (earlier, later)) WITHOUT ROWID;"
        )
        self._first_ids: set[int | None] = set()

    def close(self) -> None:
        self._database.close()

    def add(self, clues: Clues) -> None:
        pairs = list(pairwise(clues.openings))
        if clues.session_id:
            pairs.append((clues.session_id, clues.openings[0]))
        self._database.executemany("INSERT OR IGNORE INTO follows VALUES (?, ?)", pairs)
        if len(self._first_ids) < 2:
            self._first_ids.add(clues.session_id)

    def find(self, clues: Clues) -> Origin:
        opening = clues.openings[0]
        for earlier, later in pairwise(clues.openings):
            if self._has_more_followers(earlier, _MAX_CONTINUATIONS):
                opening = later
        of_turns = clues.openings[:-2]
        openings = of_turns if opening in of_turns else [*of_turns, opening]
        session_id = clues.session_id
        is_on_every_row = len(self._first_ids) == 1
        if session_id is None or is_on_every_row or self._has_more_followers(session_id, _MAX_OPENINGS):
            return Origin(opening, opening, openings)
        return Origin(session_id, opening, [*openings, session_id] if clues.is_id_unique else openings)

    def _has_more_followers(self, earlier: int, most: int) -> bool:
        query = "SELECT 1 FROM follows WHERE earlier = ? LIMIT 1 OFFSET ?"
        return self._database.execute(query, (earlier, most)).fetchone() is not None
