"""The canary and its repeats on real samples, against a real engine whose answers a go-between spoils."""

import re
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file

from eagle3pipe.manage.verify import verify_shards
from eagle3pipe.system.errors import Refusal
from tests import tiny
from tests.pipeline.proxy import change_states, proxied
from tests.pipeline.test_extraction import LAYER_IDS, assert_states_are_transformers

pytestmark = pytest.mark.slow


@pytest.fixture
def job(job):
    return job.but("until=extract")


def scale_logprobs(_request, reply):
    """The best token stays the best, as with a factor on the logits that we do not know of."""
    for choice in reply.get("choices", []):
        for candidates in (choice["logprobs"] or {}).get("top_logprobs", []):
            candidates |= {name: value * 1.5 for name, value in candidates.items()}


def mix_up_single_requests(request, reply):
    if request.get("max_tokens") == 1:
        change_states(reply, lambda states: states.roll(1, 0))


def spoil_decoded_middle_layer(request, reply):
    def change(states):
        states[len(request["prompt"]) :, 1] *= -1
        return states

    change_states(reply, change)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda _, reply: change_states(reply, lambda states: states[:, [0, 1, 2, 2]]), "predicts only"),
        (lambda _, reply: reply.get("tokens", []).append(5), "it tokenizes"),
        (mix_up_single_requests, "batched and single requests disagree"),
        (spoil_decoded_middle_layer, "batched and single requests disagree at layer 4"),
        (scale_logprobs, "log-probabilities are not those of its last state"),
    ],
)
def test_the_canary_stops_a_wrong_engine_before_anything_is_stored(job, spoil, message):
    with (
        proxied(job, spoil) as job,
        pytest.raises(Refusal, match=f"failed the canary: .*{message}") as refused,
    ):
        job.run()
    assert not job.shard_files() and "min_cosine" not in str(refused.value)


@pytest.mark.parametrize("spoiled", ["sampled", "greedy beside them"])
def test_the_canary_stops_an_engine_whose_sampler_is_broken(job, spoiled):
    asked = Counter()

    def contradict_the_tokens(request, reply):
        asked[str(request)] += 1  # the greedy requests are first made on their own
        if request.get("temperature") if spoiled == "sampled" else asked[str(request)] == 2:
            change_states(reply, lambda states: -states)

    job = job.but("data.temperature=0.6", "data.top_p=0.95")
    with proxied(job, contradict_the_tokens) as job, pytest.raises(Refusal, match="sampler is at fault"):
        job.run()


def test_log_probabilities_after_the_temperature_are_refused_at_the_start(job):
    with (
        proxied(
            job, lambda request, reply: request.get("temperature") and scale_logprobs(request, reply)
        ) as job,
        pytest.raises(Refusal, match="without --logprobs-mode"),
    ):
        job.run("data.temperature=0.6")


def test_the_canary_sees_a_middle_layer_differ_from_the_stored_ones(job):
    job.run("data.max_samples=10")
    with (
        proxied(job, lambda _, reply: change_states(reply, lambda states: states[:, [0, 2, 2, 3]])) as job,
        pytest.raises(Refusal, match=r"stored earlier .* at layer 4"),
    ):
        job.run()


@pytest.mark.parametrize("doubted", [True, False])
def test_redo_trains_and_measures_again_only_after_the_canary_doubted_the_shards(copy, doubted):
    if doubted:
        with (
            proxied(
                copy, lambda _, reply: change_states(reply, lambda states: states[:, [0, 2, 2, 3]])
            ) as job,
            pytest.raises(Refusal, match="redo=extract"),
        ):
            job.run("data.max_samples=50")
    scores = set(copy.folder.glob("evaluations/*"))
    later = ["train", "export", "evaluate"] if doubted else []
    with copy.but("redo=extract").opened() as run:
        assert run.remaining_stages(run.done_by_stage()) == ["extract", *later]
    assert copy.run("redo=extract") == ["extract", *later]
    assert all(score.exists() != doubted for score in scores)
    assert copy.run("redo=extract") == ["extract"]


def test_an_engine_that_gives_no_log_probabilities_is_still_used(job, caplog):
    with proxied(
        job, lambda _, reply: [each.update(logprobs=None) for each in reply.get("choices", [])] and None
    ) as job:
        job.run()
    assert re.search("The canary passed.*it gives no log-probabilities", caplog.text)


@pytest.mark.parametrize("family", ["mixtral", "mistral"])
def test_deep_layers_may_differ_from_pass_to_pass_only_in_a_mixture_of_experts(job, tmp_path, family, caplog):
    def reroute(_request, reply):
        def turn(states):
            noise = torch.randn(states[:, 2].shape) * states[:, 2].float().std(-1, keepdim=True)
            states[:, 2] = 0.92 * states[:, 2] + 0.39 * noise
            return states

        change_states(reply, turn)

    with proxied(
        job.but(f"model.path={tiny.save_llama(tmp_path / 'model', model_type=family)}"), reroute
    ) as job:
        if family == "mistral":
            with pytest.raises(Refusal, match="disagree at layer 5"):
                job.run()
        else:
            assert "extract" in job.run("data.max_samples=10") and "extract" in job.run()
    assert re.search(r"median cosines of 1.000, 1.000, 0.8\d\d, 1.000", caplog.text)


def wrong_last_states(_request, states):
    states[-4:, -1] = states[:4, -1]


def wrong_block_in_the_prompt(_request, states):
    states[:18] = states[:18].flip(0)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(wrong_last_states, "log-probabilities"), (wrong_block_in_the_prompt, "second prefill")],
)
@pytest.mark.parametrize("sound_samples", [10, 36])
def test_an_engine_that_goes_wrong_on_real_samples_leaves_no_wrong_state(
    job, llama, fault, words, sound_samples
):
    answered = []

    def spoil_late_answers(request, reply):
        if request.get("stop_token_ids"):
            answered.append(request)
            if len(answered) > sound_samples:
                change_states(reply, lambda states: fault(request, states) or states)

    job = job.but("engine.concurrency=1")
    with proxied(job, spoil_late_answers) as spoiled, pytest.raises(Refusal, match=f"real sample: .*{words}"):
        spoiled.run()
    assert len(answered) == (16 if sound_samples == 10 else 40)
    assert verify_shards(job.folder)[1]
    assert job.run() == ["extract"]
    job.assert_each_sample_is_stored_once()
    for split in (job.artifacts().training_split, job.artifacts().evaluation_split):
        assert_states_are_transformers(llama, split, greedy=True)


@pytest.mark.parametrize("last_too", [False, True])
def test_states_that_a_preemption_recomputed_need_not_give_the_log_probabilities_exactly(job, last_too):
    """Both prefills take other experts than decoding did. Only the last token was decoded after that."""
    answering = []

    def reroute(request, reply):
        def turn(states):
            rows = slice(None if last_too else -1)
            states[rows, -1] += 0.1 * states[rows, -1].roll(1, -1)
            return states

        answering.extend(request.get("stop_token_ids", []))
        if answering:  # the canary is over
            change_states(reply, turn)

    with (
        proxied(job, reroute) as job,
        pytest.raises(Refusal, match="2 of 2 tokens") if last_too else nullcontext(),
    ):
        assert "extract" in job.run()


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_answers_of_a_sampler_that_goes_wrong_under_load_are_not_kept(job, llama, temperature):
    answered = []

    def write_nonsense(request, reply):
        answered.extend(request.get("stop_token_ids", [])[:1])
        if len(answered) > 10 and request.get("stop_token_ids"):
            tokens, choice = request["prompt"] + [77] * 7, reply["choices"][0]
            states = tiny.reference_states(llama, tokens, LAYER_IDS)[0]
            path = reply["kv_transfer_params"]["hidden_states_path"]
            save_file({"hidden_states": states, "token_ids": torch.tensor(tokens)}, path)
            sure = {f"token_id:{n}": -1e-6 - 2.0 * n - 12 * bool(n) for n in range(10)}
            choice.update(token_ids=[77] * 8, logprobs=request["logprobs"] and {"top_logprobs": [sure] * 8})

    job = job.but("engine.concurrency=1", f"data.temperature={temperature}")
    with proxied(job, write_nonsense) as spoiled, pytest.raises(Refusal, match="8 of its 8 tokens"):
        spoiled.run()
    assert job.run() == ["extract"]
    job.assert_each_sample_is_stored_once()
    for split in (job.artifacts().training_split, job.artifacts().evaluation_split):
        assert [77] * 8 not in [each.input_ids[-8:].tolist() for each in split.store.sequences(split.ids)]


def test_a_round_under_a_disk_budget_ends_with_a_checked_sample(job):
    answered = []

    def spoil_late_answers(request, reply):
        answered.extend(request.get("stop_token_ids", [])[:1])
        if len(answered) > 20 and request.get("stop_token_ids"):  # after the 16th training sample
            change_states(reply, lambda states: states.flip(0))

    job = job.but("engine.concurrency=1", "shards.disk_budget=1200kB", "data.held_out=0.01")
    with proxied(job, spoil_late_answers) as spoiled, pytest.raises(Refusal, match="real sample"):
        spoiled.run()
    assert 20 < len(answered) < 33 and not any(job.folder.glob("checkpoints/*/rounds/*"))
