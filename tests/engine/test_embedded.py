import random

import pytest
import torch

from eagle3pipe.engine.embedded.batcher import Batcher, Generation, load_model
from tests import tiny

LAYER_IDS = [0, 3, 7, 8]


def finish(batcher, generations, arrivals_a_step):
    waiting = list(generations)
    while not all(each.done.is_set() for each in generations):
        for each in waiting[:arrivals_a_step]:
            batcher.inbox.put(each)
        del waiting[:arrivals_a_step]
        batcher.step()
    return generations


@pytest.fixture(scope="module", params=["llama", "sliding window"])
def folder(request, llama, tmp_path_factory):
    if request.param == "llama":
        return llama
    return tiny.save_llama(tmp_path_factory.mktemp("mistral"), model_type="mistral", sliding_window=10)


@pytest.mark.parametrize("arrivals_a_step", [1, 12])
def test_requests_that_come_and_go_get_what_transformers_gives_each_alone(folder, arrivals_a_step):
    rng = random.Random(0)
    asked = [Generation(rng.choices(range(259), k=rng.randint(1, 70)), rng.randint(1, 14)) for _ in range(12)]
    for each in finish(Batcher(load_model(folder), LAYER_IDS), asked, arrivals_a_step):
        states, best = tiny.reference_states(folder, each.prompt + each.answer[:-1], LAYER_IDS)
        assert best[len(each.prompt) - 1 :] == each.answer and len(each.answer) == each.max_tokens
        torch.testing.assert_close(torch.cat(each.states).float(), states, rtol=0.005, atol=1e-4)


def test_sampling_follows_the_seed_and_ends_at_a_stop_token(llama):
    batcher = Batcher(load_model(llama), LAYER_IDS)
    asked = [Generation([9, 8], 10, 1.0, 0.9, seed) for seed in (1, 1, 2)]
    asked += [Generation([9, 8], 10, 1.0, 1e-6, 3), Generation([9, 8], 10)]
    first, again, other, narrow, greedy = (each.answer for each in finish(batcher, asked, 1))
    assert first == again != other and narrow == greedy
    [stopped] = finish(batcher, [Generation([9, 8], 10, stop_token_ids=frozenset([greedy[3]]))], 1)
    assert stopped.answer == greedy[: greedy.index(greedy[3]) + 1]
