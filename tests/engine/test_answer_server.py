"""What the user's running servers may do while they write the answers."""

import asyncio
import time
from contextlib import ExitStack, asynccontextmanager

import pytest

from eagle3pipe.engine import answer_server
from eagle3pipe.engine.answer_server import AnswerPool
from eagle3pipe.engine.client import Client, Request, RequestFailed
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.processes import free_port
from tests.engine.scripted import PROBE, Script, serving

ASKED, WHOLE = Request([5], 20, 0.7, 0.9, 3, (12,)), [6, 7, 8, 9, 10, 11, 12]


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    for name in ("_FIRST_PAUSE", "_LONGEST_PAUSE", "_POLL_SECONDS"):
        monkeypatch.setattr(answer_server, name, 0.01)


@asynccontextmanager
async def pool_of(*urls):
    clients = [Client(url, "right", 30) for url in urls]
    async with AnswerPool(clients, 2, "acme/tiny-1", PROBE) as pool, asyncio.timeout(60):
        yield pool


def answers(scripts, *requests):
    async def ask(urls):
        async with pool_of(*urls) as pool:
            return await asyncio.gather(*map(pool.answer, requests))

    with ExitStack() as stack:
        return asyncio.run(ask([stack.enter_context(serving(script)) for script in scripts]))


def failing(*statuses):
    """For real requests, one after the other."""
    coming = iter(statuses)
    return lambda _, request: next(coming, None) if request.get("prompt") == ASKED.prompt else None


def test_no_default_of_the_server_decides_the_sampling_and_no_seed_slows_it():
    [reply] = answers([script := Script(key="right")], ASKED)
    assert (reply.answer, reply.cut_off) == (WHOLE, False) and reply.server.endswith("(/models/Tiny-1)")
    sent, neutral = script.completions[-1], {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert sent.items() >= (neutral | {"temperature": 0.7, "top_p": 0.9}).items() and "seed" not in sent


@pytest.mark.parametrize("changes", [{"most_new": 3}, {"beyond_the_end": 2}])
def test_the_servers_own_limit_and_a_drafts_last_step_change_no_answer(changes):
    stopped, cut = answers([Script(**changes)], ASKED, Request([20], 5))
    assert (stopped.answer, stopped.cut_off) == (WHOLE, False)
    assert (cut.answer, cut.cut_off) == ([21, 22, 23, 24, 25], True)


def test_a_short_context_serves_the_answers_that_end_within_it():
    script = Script(cards=[{"id": "chat", "max_model_len": 10}])
    assert answers([script], ASKED)[0].answer == WHOLE and script.completions[-1]["max_tokens"] == 9
    with pytest.raises(RequestFailed, match="context of 10 tokens is too short"):
        answers([script], Request([20], 15))


def test_each_server_gets_its_concurrency_and_no_more_when_another_is_down():
    scripts = [Script(before=lambda *_: time.sleep(0.03)) for _ in range(2)]
    answers([*scripts, Script(before=lambda *_: 502)], *[ASKED] * 16)
    assert [script.most_in_flight for script in scripts] == [2, 2]


def test_a_busy_server_is_asked_until_it_answers():
    assert answers([Script(before=failing(*[429] * 4, *[503] * 4, 500, "drop"))], ASKED)[0].answer == WHOLE


@pytest.mark.parametrize("statuses", [[400], [500, "drop", 504]])
def test_a_request_that_is_refused_or_that_keeps_breaking_the_server_is_given_up(statuses):
    with pytest.raises(RequestFailed, match=f"answered {statuses[-1]}"):
        answers([Script(before=failing(*statuses))], ASKED)


def test_an_answer_to_a_prompt_that_the_server_has_cut_is_not_taken():
    script = Script()
    script.choice = lambda request: Script.choice(script, request | {"prompt": request["prompt"][-3:]})
    with pytest.raises(RequestFailed, match="cut or changed the prompt"):
        answers([script], Request([1, 2, 3, 4], 2))


@pytest.mark.parametrize("root", ["/models/Tiny-1", "/models/Tiny-2"])
def test_a_restart_is_waited_for_and_must_bring_the_same_model(root):
    async def ask(port):
        async with pool_of(f"http://127.0.0.1:{port}") as pool:
            with serving(Script(), port):
                await pool.answer(ASKED)
            waiting = asyncio.create_task(pool.answer(ASKED))
            await asyncio.sleep(0.2)
            assert not waiting.done() and "ConnectError" in pool.latest_failure
            with serving(Script(before=lambda *_: 404), port):  # a gateway without its server
                await asyncio.sleep(0.2)
            with serving(renamed := Script(cards=[{"id": "new name", "root": root}]), port):
                return (await waiting).answer, renamed.completions[-1]["model"]

    if root.endswith("1"):
        assert asyncio.run(ask(free_port())) == (WHOLE, "new name")
    else:
        with pytest.raises(Refusal, match="served /models/Tiny-1, and now serves /models/Tiny-2"):
            asyncio.run(ask(free_port()))


def test_the_model_is_found_among_adapters_other_names_and_other_models():
    cards = [
        {"id": "sql", "root": "/adapters/tiny-1-sql", "parent": "chat"},
        {"id": "other", "root": "/models/Other"},
        {"id": "chat", "root": "nvidia/Tiny-1-FP4"},
        {"id": "alias", "root": "nvidia/Tiny-1-FP4"},
    ]
    answers([script := Script(cards=cards)], ASKED)
    assert {each["model"] for each in script.completions} == {"chat"}


def test_a_gateway_without_tokenize_has_its_tokens_checked_by_a_completion():
    only_v1 = {"before": lambda path, _: None if path.startswith("/v1") else 404}
    assert answers([Script(**only_v1, tokenize=lambda text: [1, *text.encode()])], ASKED)[0].answer == WHOLE
    with pytest.raises(Refusal, match="tokenizes 'abc' as"):
        answers([Script(**only_v1, tokenize=lambda _: [1, 2, 3])], ASKED)


def trimmed(request):
    choice = Script().choice(request)
    return choice | {"token_ids": choice["token_ids"][: -1 if choice["finish_reason"] == "stop" else None]}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"key": "another"}, "refuses our key.*VLLM_API_KEY"),
        ({"tokenize": lambda _: [1, 2]}, r"tokenizes 'abc' as \[1, 2\]"),
        ({"cards": [{"id": "a"}, {"id": "b"}]}, r"lists 2 models \(a, b\)"),
        ({"choice": trimmed}, "leaves out the token that ends an answer"),
        ({"choice": lambda _: {"text": "d", "finish_reason": "stop"}}, "no token ids.*return_token_ids"),
    ],
)
def test_a_server_that_is_set_up_wrongly_is_refused_with_the_cause(changes, words):
    with pytest.raises(Refusal, match=words):
        answers([Script(**changes)], ASKED)
