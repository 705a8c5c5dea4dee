"""Rows to samples: in this process for the first few, then on all cores."""

import ctypes
import gc
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path

from eagle3pipe.data.chat import Chat
from eagle3pipe.data.rows import BadRow, Row
from eagle3pipe.data.shapes import Conversation, Reading, read_row
from eagle3pipe.errors import Explained, StageFailure
from eagle3pipe.samples import Tokens
from eagle3pipe.store.samples import Packed, pack, prompt_digest

ROWS_BEFORE_POOL = 2000
_BATCH_ROWS, _BATCH_CHARACTERS = 128, 1_000_000
_MAX_WORKERS = 32  # one process that reads and stores cannot feed more
_PR_SET_PDEATHSIG = 1

Converted = list[Packed] | BadRow
RowBatch = list[tuple[int, Row]]  # each row with the index of its source


def first_prompt(tokens: Tokens) -> list[int]:
    """What comes before the first answer; the first half, if the text has no prompt."""
    return tokens.input_ids[: tokens.loss_mask.index(1) or max(len(tokens.input_ids) // 2, 1)]


@dataclass(frozen=True)
class Converter:
    chat: Chat
    readings: list[Reading]
    generate: bool
    max_length: int

    def convert(self, source: int, row: Row) -> Converted:
        try:
            content, label = read_row(row, self.readings[source])
            packed = self._from_tokens(content) if isinstance(content, Tokens) else self._from_text(content)
            return [replace(each, label=label) for each in packed] if label else packed
        except BadRow as error:
            return BadRow(error.reason, error.detail)  # a new one, which holds no frames alive

    def _from_text(self, conversation: Conversation) -> list[Packed]:
        if self.generate:
            return [self._prompt(*self.chat.without_answers(conversation, self.max_length))]
        return self._answered(*self.chat.with_answers(conversation, self.max_length))

    def _from_tokens(self, tokens: Tokens) -> list[Packed]:
        self._check_vocabulary(tokens.input_ids)
        if 1 not in tokens.loss_mask[2:]:
            raise BadRow("no answer", "loss_mask marks no token after the first two")
        return (
            [self._prompt(first_prompt(tokens), None)] if self.generate else self._answered([tokens], False)
        )

    def _prompt(self, ids: list[int], conversation: str | None) -> Packed:
        if len(ids) >= self.max_length:
            raise BadRow(
                "prompt too long",
                f"it leaves no room for an answer in data.max_length={self.max_length} tokens",
            )
        self._check_vocabulary(ids)
        return pack(ids, None, prompt_digest(ids), conversation)

    def _answered(self, sequences: list[Tokens], turns_left_out: bool) -> list[Packed]:
        limit, samples = self.max_length, []
        for tokens in sequences:
            ids, mask = tokens.input_ids[:limit], tokens.loss_mask[:limit]
            if 1 in mask[2:]:  # the draft predicts token t + 2 from state t
                self._check_vocabulary(ids)
                truncated = len(tokens.input_ids) > limit or (turns_left_out and tokens is sequences[-1])
                samples.append(pack(ids, mask, prompt_digest(first_prompt(sequences[0])), None, truncated))
        if not samples:
            raise BadRow("answer truncated away", f"no answer starts within data.max_length={limit} tokens")
        return samples

    def _check_vocabulary(self, ids: list[int]) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.chat.vocab_size:
                raise BadRow(
                    "token outside the vocabulary",
                    f"the target has {self.chat.vocab_size} tokens and the row has id {token}; "
                    "tokenize it with this model's tokenizer",
                )


def convert_rows(
    converter: Converter, rows: Iterator[tuple[int, Row]]
) -> Generator[tuple[Row, Converted], None, None]:
    """In input order. Close the generator to stop early."""
    workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    for count, (source, row) in enumerate(rows, 1):
        yield row, converter.convert(source, row)
        if count == ROWS_BEFORE_POOL and workers > 1:
            yield from _in_pool(converter, rows, workers)
            return


def _in_pool(
    converter: Converter, rows: Iterator[tuple[int, Row]], workers: int
) -> Iterator[tuple[Row, Converted]]:
    # Forked workers share the loaded tokenizer; new interpreters would each import and load their own.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (converter, os.getpid()))
    pending: deque[tuple[RowBatch, Future[list[Converted]]]] = deque()
    unreadable = None
    try:
        while True:
            while unreadable is None and len(pending) < 2 * workers:
                batch, unreadable = _next_batch(rows)
                if not batch:
                    break
                pending.append((batch, pool.submit(_convert_batch, batch)))
            if not pending:
                break
            batch, future = pending.popleft()
            yield from zip((row for _, row in batch), future.result(), strict=True)
    except BrokenProcessPool as error:
        raise StageFailure("A tokenizing process died, most likely for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)
    if unreadable is not None:  # only now: damage past data.max_samples must not matter
        raise unreadable


def _next_batch(rows: Iterator[tuple[int, Row]]) -> tuple[RowBatch, Exception | None]:
    batch: RowBatch = []
    size = 0
    try:
        for source, row in rows:
            batch.append((source, row))
            size += len(row.content) if isinstance(row.content, str) else 0
            if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
                break
    except Explained as error:
        return batch, error
    return batch, None


_converter: Converter


def _start_worker(converter: Converter, parent: int) -> None:
    global _converter
    _converter = converter
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before that call
        os._exit(1)
    _let_go_of_files()
    gc.freeze()  # collecting would touch, and so copy, every object of the parent
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _let_go_of_files() -> None:
    """A fork shares the parent's open files and sockets, and with them the lock on the run folder.

    They are replaced, not closed, because inherited objects still know their numbers.
    """
    with Path(os.devnull).open("r+b") as nothing:
        for entry in list(Path("/proc/self/fd").iterdir()):
            if int(entry.name) > 2 and (entry.is_file() or entry.is_socket()):
                os.dup2(nothing.fileno(), int(entry.name))


def _convert_batch(batch: RowBatch) -> list[Converted]:
    return [_converter.convert(source, row) for source, row in batch]
