"""A plain vLLM, started as a user would, writes a run's answers; each test looks at one side of that."""

import json
import threading
from types import SimpleNamespace

import pytest

from eagle3pipe.engine.client import healthy
from eagle3pipe.manage.status import run_status
from tests import tiny
from tests.conftest import at_home
from tests.flows.commands import Command, flow_run_of, seen
from tests.flows.receiver import receiving
from tests.pipeline.proxy import relaying
from tests.pipeline.runs import Job, wait_for
from tests.preflight.bench import leave_free
from tests.vllm.environment import needs_vllm, serving

pytestmark = [pytest.mark.vllm, needs_vllm, pytest.mark.timeout(900)]

KEY, SAMPLES, AT_ONCE, BEFORE_THE_KILL = "the-users-own-key", 24, 3, 20


def save_model(folder):
    """Its turns often end by themselves, and its sampling defaults would change its greedy answers."""
    from safetensors.torch import load_file, save_file
    from transformers import AutoTokenizer

    weights = load_file(tiny.save_llama(folder) / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights["lm_head.weight"][AutoTokenizer.from_pretrained(folder).eos_token_id] *= -2
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 5.0}))
    return folder


def production(model, log):
    """With prefix caching, the model's generation_config.json, two names, and a low limit on answers."""
    options = ["--served-model-name", "chat", "alias", "--enable-prefix-caching"]
    return serving(
        model, log, *options, "--override-generation-config", '{"max_new_tokens": 6}', VLLM_API_KEY=KEY
    )


@pytest.fixture(scope="module")
def story(tmp_path_factory, prefect):
    """Killed while answering; repeated while the server holds the GPU; and repeated once it is stopped."""
    folder = tmp_path_factory.mktemp("answers")
    story = SimpleNamespace(model=save_model(folder / "tiny-chat"), before=[], held=[], after=[])
    rows = [{"turns": [f"first {number}", "second", "third"]} for number in range(SAMPLES)]
    (folder / "turns.jsonl").write_text("\n".join(map(json.dumps, rows)))
    killed, counting = threading.Event(), threading.Lock()

    def note(request, reply):
        if request.get("max_tokens", 0) > 2:  # else it is a trial
            with counting:
                holds = len(story.before) >= BEFORE_THE_KILL and not killed.is_set()
                asked = story.held if holds else story.after if killed.is_set() else story.before
                asked.append((request["prompt"], reply["choices"][0]["finish_reason"]))
            if holds:
                killed.wait()

    with at_home(folder / "home"), receiving() as (address, told):
        with production(story.model, folder / "vllm.log") as url, relaying(url, KEY, note) as relay:
            story.job = job = Job(
                folder / "run",
                *(f"model.path={story.model}", f"data.path={folder / 'turns.jsonl'}", "until=extract"),
                *("data.max_length=256", "data.max_new_tokens=16", "data.temperature=0"),
                *(f"engine.answer_urls=['{relay}']", f"engine.answer_concurrency={AT_ONCE}"),
            )
            with pytest.MonkeyPatch.context() as taken:
                leave_free(10, folder, taken)
                taken.setenv("VLLM_API_KEY", KEY)
                with Command(job, "preflight.waive=[driver,kernels,compiler]") as first:
                    first.until(lambda: len(story.held) == AT_ONCE)  # so it has taken all earlier replies
                killed.set()
                story.killed = run_status(job.folder)
                more = "preflight.waive=[driver,kernels,compiler]", f"notify.urls=[{address}]"
                with Command(job, *more) as second:
                    story.output, story.flow_run = second.ends_with(2), second.flow_run
            story.still_serving, story.answered = healthy(url), run_status(job.folder)
        story.told = wait_for(lambda: told)
        job.run()
        story.finished = run_status(job.folder)
    return story


def test_no_finished_answer_is_asked_for_twice(story):
    finished = [prompt for prompt, reason in story.before if reason == "stop"]
    again = [prompt for prompt, _ in story.after]
    assert len(finished) > AT_ONCE and not any(prompt in again for prompt in finished)
    assert len(set(map(tuple, again))) == len(again)
    # Some of those that were in flight go on from a finished turn.
    assert any(held[: len(prompt)] == prompt for held, _ in story.held for prompt in finished)
    assert story.killed["stages"]["extract"] == "failed" and story.killed["answers"]["done"] < SAMPLES


def test_the_run_ends_once_it_needs_the_gpu_and_says_so_everywhere(story, prefect):
    assert "Stop your server, and repeat the command" in story.output and "Retry" not in story.output
    assert story.still_serving and story.answered["engine_loads"] == 0
    assert story.answered["answers"] == {"done": SAMPLES, "total": SAMPLES}
    assert story.answered["stages"]["extract"] == "pending"
    assert [(each["type"], each["title"].endswith("needs the GPUs")) for each in story.told] == [
        ("info", True)
    ]
    assert flow_run_of(prefect, story.flow_run)["state"]["name"] == "Needs GPUs"
    bars = [each for each in seen(prefect, "artifacts", story.flow_run) if each["key"] == "answer"]
    assert [each["data"] for each in bars] == [100]


def test_the_repeat_needs_no_server_and_the_answers_are_the_models_own(story):
    assert (story.finished["samples"], story.finished["engine_loads"]) == (SAMPLES, 1)
    lengths = set()
    for split in story.job.artifacts().splits:
        assert not split.answers.unverified_servers()
        for prompt, answer in split.turns():
            assert (
                tiny.reference_states(story.model, prompt + answer[:-1], [0])[1][len(prompt) - 1 :] == answer
            )
            lengths.add(len(answer))
    assert max(lengths) > 6  # the server's own limit
    stored = [path.read_bytes() for path in story.job.folder.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in each for each in stored)
