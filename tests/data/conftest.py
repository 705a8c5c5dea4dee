import itertools
import json
import re
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

import pytest

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.data.prepare import prepare_samples
from eagle3pipe.data.snapshot import Snapshot
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.target.resolve import resolve_target
from tests import tiny
from tests.data.examples import CHATS
from tests.data.tiktoken_tokenizer import IDS, TEMPLATE, save_tiktoken_tokenizer


@dataclass
class Preparer:
    """A target without weights, and a run folder to prepare data for it in."""

    run_dir: Path
    model: ModelSettings

    def __post_init__(self):
        self.target = resolve_target(self.model, self.run_dir)
        self.numbers = itertools.count()

    @property
    def chat(self):
        return load_chat(self.model, self.target)

    def folder(self):
        return self.run_dir / "samples" / str(next(self.numbers))

    def write(self, rows):
        path = self.run_dir.parent / f"rows{next(self.numbers)}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def __call__(self, source, **settings):
        """`source` is a path or a list of rows. Unless told otherwise, answers are kept."""
        path = self.write(source) if isinstance(source, list) else source
        data = DataSettings(path=path and str(path), **{"responses": "keep", "max_rejected": 1} | settings)
        Snapshot(self.run_dir).release()
        return prepare_samples(data, self.model, self.target, self.folder())

    def supervised(self, sample):
        runs = groupby(zip(sample.input_ids, sample.loss_mask, strict=True), key=lambda pair: pair[1])
        return [self.chat.decode([token for token, _ in run]) for flag, run in runs if flag]

    def text(self, sample):
        return self.chat.decode(sample.input_ids)

    def rejected(self):
        return [json.loads(line) for line in (self.run_dir / "rejected.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def preparer(tmp_path_factory):
    """Makes a Preparer from a function that saves a tokenizer."""

    def make(save, *arguments, eos=2, config=(), **settings):
        root = tmp_path_factory.mktemp("data")
        save(root / "model", *arguments)
        config = {"vocab_size": 272, "eos_token_id": eos, "max_position_embeddings": 65_536} | dict(config)
        (root / "model" / "config.json").write_text(json.dumps(config))
        return Preparer(root / "run", ModelSettings(path=str(root / "model"), **settings))

    return make


@pytest.fixture(scope="session")
def chatml(preparer):
    return preparer(tiny.save_tokenizer)


@pytest.fixture(scope="session")
def imitation(preparer):
    """Makes a Preparer with one of the templates in chats/, each of which imitates a real one."""

    def save(folder, template):
        from tokenizers import Tokenizer

        tiny.save_tokenizer(folder, template)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(sorted({*re.findall(r"<\|\w+\|>", template), "<think>", "</think>"}))
        tokenizer.save(str(folder / "tokenizer.json"))

    return cache(lambda name: preparer(save, (CHATS / "templates" / f"{name}.jinja").read_text()))


@pytest.fixture(scope="session", params=["own", pytest.param("kimi", marks=tiny.needs_shared)])
def reasoning_template(request):
    return TEMPLATE if request.param == "own" else (tiny.SHARED / "kimi/chat_template.jinja").read_text()


@pytest.fixture(scope="session")
def thinker(preparer, reasoning_template):
    return preparer(save_tiktoken_tokenizer, reasoning_template, eos=IDS["[EOS]"], trust_remote_code=True)
