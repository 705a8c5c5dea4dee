"""Check the recorder against a running vLLM: python -m scripts.tools.check_recorder URL MODEL WORK_DIR

The official clients send each request twice, to the server and through the recorder, and the replies must be
equal. A third request asks the server for its token ids. The samples that a run prepares from the recording
must hold exactly those. MODEL is the served folder or hub id.

Serve in float32, so that answers repeat, and with `--enable-auto-tool-choice --tool-call-parser hermes`.
"""

import argparse
import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anthropic
import httpx
import openai

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.data.prepare import prepare_samples
from eagle3pipe.data.tally import describe
from eagle3pipe.engine.metrics import metric_samples
from eagle3pipe.samples import Tokens, turns_of
from eagle3pipe.settings.data import DataSettings
from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.target.resolve import resolve_target
from scripts.tools.recorder_process import recording

QUESTIONS = Path(__file__).parents[2] / "examples/requests.jsonl"
KEY = "sk-a-key-that-must-not-be-recorded"
SCHEMA = {
    "type": "object",
    "properties": {"part": {"enum": ["tyre", "chain"]}},
    "required": ["part"],
    "additionalProperties": False,
}
TOOL = {
    "type": "function",
    "function": {"name": "stock", "strict": True, "parameters": SCHEMA},
}
ANSWER_TOKENS = 24
_TEXTS = {"content", "text", "delta", "arguments", "partial_json", "reasoning", "thinking"}
_PER_REQUEST = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "signature"}

Json = dict[str, Any]
Turn = tuple[tuple[int, ...], tuple[int, ...]]  # a prompt and its answer


def comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: comparable(each) for name, each in value.items() if name not in _PER_REQUEST}
    return [comparable(each) for each in value] if isinstance(value, list) else value


def joined(chunks: list[Json]) -> Any:
    """A busy server sends several tokens in one chunk, so only fields and joint texts are compared."""
    texts: dict[tuple, str] = {}
    others = set()

    def visit(value: Any, path: tuple) -> None:
        if isinstance(value, list):
            for each in value:
                visit(each, path)
        elif isinstance(value, dict):
            for name, each in value.items():
                visit(each, (*path, value.get("index"), name))
        elif isinstance(value, str) and path[-1] in _TEXTS:
            texts[path] = texts.get(path, "") + value
        elif path[-1] != "sequence_number":
            others.add((path, value))

    visit(chunks, ())
    return texts, others


@dataclass
class CheckResult:
    server: str
    recorder: str
    model: str
    sent: list[str] = field(default_factory=list)
    unequal: list[tuple[Json, Any, Any]] = field(default_factory=list)
    with_ids: set[Turn] = field(
        default_factory=set
    )  # the server's own, for requests that are recorded as ids
    as_text: set[Turn] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._openai = {
            url: openai.OpenAI(base_url=f"{url}/v1", api_key=KEY) for url in (self.server, self.recorder)
        }
        self._anthropic = {url: anthropic.Anthropic(base_url=url, api_key=KEY) for url in self._openai}

    def _call(self, url: str, api: str, request: Json) -> Any:
        create = {
            "chat": self._openai[url].chat.completions.create,
            "completions": self._openai[url].completions.create,
            "responses": self._openai[url].responses.create,
            "messages": self._anthropic[url].messages.create,
        }[api]
        try:
            reply = create(model=self.model, **request)
        except openai.BadRequestError as error:
            return error.status_code, error.body
        if request.get("stream"):
            return joined([comparable(chunk.to_dict(warnings=False)) for chunk in reply])
        return comparable(reply.to_dict(warnings=False))

    def compare(self, api: str, **request: Any) -> None:
        direct, recorded = (self._call(url, api, request) for url in (self.server, self.recorder))
        self.sent.append(f"{api}, streamed" if request.get("stream") else api)
        if direct != recorded:
            self.unequal.append((request, direct, recorded))

    def server_ids(self, route: str, request: Json) -> tuple[Json, set[Turn]]:
        body = request | {"model": self.model, "return_token_ids": True}
        reply = httpx.post(f"{self.server}/v1/{route}", json=body, timeout=None).json()
        return reply["choices"][0], {
            (tuple(each.get("prompt_token_ids") or reply["prompt_token_ids"]), tuple(each["token_ids"]))
            for each in reply["choices"]
        }

    def chat(self, messages: list[Json], stream: bool, **more: Any) -> Json:
        request = {"messages": messages, "temperature": 0, "max_tokens": ANSWER_TOKENS} | more
        self.compare("chat", stream=stream, **request)
        choice, turns = self.server_ids("chat/completions", request)
        self.with_ids |= turns
        return {
            name: choice["message"][name]
            for name in ("role", "content", "tool_calls")
            if choice["message"].get(name)
        }

    def session(self, number: int, question: str) -> None:
        """One user's requests, on every API."""
        stream = bool(number % 2)

        def user(text: str) -> Json:
            return {"role": "user", "content": text}

        history = [user(question)]
        for following in ("Why?", "Thank you."):
            history += [self.chat(history, stream), user(following)]
        self.chat(history, not stream)
        self.chat([user(f"Two ideas. {question}")], stream, n=2, temperature=0.8, seed=number)
        self.chat([user(f"Briefly. {question}")], stream, stop=[" the", "e"][number // 2 % 2])

        history = [user(f"Look it up. {question}")]
        forced = {"type": "function", "function": {"name": "stock"}}
        calling = {"role": "assistant", "content": ""} | self.chat(
            history, stream, tools=[TOOL], tool_choice=forced, max_tokens=200
        )
        result = {"role": "tool", "content": "4", "tool_call_id": calling["tool_calls"][0]["id"]}
        self.chat([*history, calling, result], stream, tools=[TOOL])

        request = {"prompt": f"Q: {question}\nA:", "temperature": 0, "max_tokens": ANSWER_TOKENS}
        self.compare("completions", stream=stream, **request)
        self.with_ids |= self.server_ids("completions", request)[1]

        greedy = {"temperature": 0, "max_tokens": ANSWER_TOKENS}
        text = f"Respond. {question}"
        self.compare("responses", stream=stream, input=text, temperature=0, max_output_tokens=ANSWER_TOKENS)
        self.with_ids |= self.server_ids("chat/completions", greedy | {"messages": [user(text)]})[1]

        history = [user(f"A message. {question}")]
        for following in ("Why?", None):
            options = {"max_tokens": ANSWER_TOKENS, "extra_body": {"temperature": 0}}
            self.compare("messages", stream=stream, messages=history, **options)
            choice, turns = self.server_ids("chat/completions", greedy | {"messages": history})
            self.as_text |= turns
            history = [
                *history,
                {"role": "assistant", "content": choice["message"]["content"]},
                user(following),
            ]

        self.compare("chat", stream=stream, messages=[user(question)], temperature=-1)  # an error

    def hang_up(self) -> int:
        """Return how many tokens the server wrote for a client that asked for 400 and soon left."""
        before = self._metric("vllm:generation_tokens_total")
        messages = [{"role": "user", "content": "Count to a thousand."}]
        with self._openai[self.recorder].chat.completions.create(
            model=self.model, messages=messages, max_tokens=400, stream=True, extra_body={"ignore_eos": True}
        ) as chunks:
            for _ in range(5):
                next(chunks)
        self.sent.append("chat, hung up")
        time.sleep(2)
        while self._metric("vllm:num_requests_running"):
            time.sleep(0.2)
        return int(self._metric("vllm:generation_tokens_total") - before)

    def _metric(self, name: str) -> float:
        return sum(each.value for each in metric_samples(httpx.get(f"{self.server}/metrics").text, name))


@dataclass(frozen=True)
class Outcome:
    check: CheckResult
    tokens_after_hanging_up: int
    status: str
    summary: str
    sampled: Counter[Turn]  # how often each answer is supervised
    same_text: set[Turn]  # of `check.as_text`: the samples have other ids for them, which spell the same


def run_check(server: str, model: str, work: Path, sessions: int) -> Outcome:
    rows = map(json.loads, QUESTIONS.read_text().splitlines()[:sessions])
    questions = [row["request"]["messages"][-1]["content"] for row in rows]
    served_name = httpx.get(f"{server}/v1/models").json()["data"][0]["id"]
    with recording(server, work / "logs") as recorder, ThreadPoolExecutor(8) as pool:
        check = CheckResult(server, recorder.url, served_name)
        list(pool.map(check.session, range(sessions), questions))
        written = check.hang_up()
        status = recorder.stop()
    settings = ModelSettings(path=model)
    target = resolve_target(settings, work / "run")
    data = DataSettings(path=str(work / "logs"), responses="keep", max_rejected=1)
    samples = prepare_samples(data, settings, target, work / "run/samples/recorded")
    sampled = Counter(
        (tuple(prompt), tuple(answer))
        for sample in samples
        for prompt, answer in turns_of(Tokens(sample.input_ids, sample.loss_mask))
    )
    chat = load_chat(settings, target)
    texts = {chat.decode(list(prompt + answer)) for prompt, answer in sampled}
    same_text = {turn for turn in check.as_text - sampled.keys() if chat.decode(list(sum(turn, ()))) in texts}
    return Outcome(check, written, status, describe(samples), sampled, same_text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", metavar="URL")
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("work", type=Path, metavar="WORK_DIR", help="a new folder")
    parser.add_argument("--sessions", type=int, default=24, help="each makes 12 requests")
    options = parser.parse_args()
    outcome = run_check(options.url, options.model, options.work.absolute(), options.sessions)
    check, sampled = outcome.check, outcome.sampled
    for request, direct, recorded in check.unequal:
        print(f"UNEQUAL {request}\n  direct:   {direct}\n  recorded: {recorded}")
    print(f"requests: {dict(Counter(check.sent))}")
    print(f"replies that differ: {len(check.unequal)} of {len(check.sent) - 1}")
    print(f"tokens written for the client that hung up: {outcome.tokens_after_hanging_up} of 400")
    print(f"recorder: {outcome.status}\nprepared: {outcome.summary}")
    exact = sum(sampled[turn] == 1 for turn in check.with_ids)
    print(f"answers recorded as ids that are supervised once, id for id: {exact} of {len(check.with_ids)}")
    from_text = sum(sampled[turn] == 1 for turn in check.as_text)
    print(f"answers recorded as text: {from_text} of {len(check.as_text)} id for id", end=", ")
    print(f"{len(outcome.same_text)} with the same text in other ids")
    if check.unequal or exact < len(check.with_ids) or sampled.total() != len(check.with_ids | check.as_text):
        raise SystemExit(f"The check failed; the samples hold {sampled.total()} answers.")


if __name__ == "__main__":
    main()
