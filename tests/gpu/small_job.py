"""The Kimi command on a random Kimi in bfloat16, with answers that are long enough to fill a small cache."""

from tests import tiny
from tests.data.tiktoken_tokenizer import IDS
from tests.gpu.cards import ONE_CARD
from tests.vllm.story import LAYERS, SMALL
from tests.vllm.tiny_kimi import build_kimi, save_kimi

SAMPLES = 200
LONGER = [
    f"data.max_samples={SAMPLES}",
    "data.max_length=512",
    "data.max_new_tokens=200",
    "data.held_out=0.15",
    "evaluate.temperature=0",
    "shards.max_tokens=2048",
    "train.batch_tokens=4096",
    "train.epochs=4",
]
CRAMPED = "engine.flags.kv_cache_memory_bytes=30M"  # for half of the requests in flight


def small_job(folder):
    """Its overrides."""
    model = build_kimi()
    model.lm_head.weight.data[IDS["<|im_end|>"]] /= 2
    save_kimi(folder / "model", model.bfloat16())
    data = tiny.save_conversations(folder / "data.jsonl", SAMPLES)
    places = [f"model.path={folder / 'model'}", f"data.path={data}", f"run.dir={folder / 'run'}"]
    return [*SMALL, *ONE_CARD, *LONGER, *places]


def assert_states_are_transformers(artifacts, samples):
    import torch

    model, last, cosines = build_kimi().model, [], []
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    splits = artifacts.training_split, artifacts.evaluation_split
    with model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])), torch.no_grad():
        for sequence in (each for split in splits for each in split.store.sequences(split.ids)):
            layers = model(torch.tensor(sequence.input_ids[None, :-1]), output_hidden_states=True)
            expected = torch.stack([*(layers.hidden_states[n][0] for n in LAYERS), last.pop()[0]], dim=1)
            cosines.append(torch.cosine_similarity(sequence.states_tensor().float(), expected, dim=-1))
    found = torch.cat(cosines)
    print(f"{len(found):,} tokens, lowest cosine {found.min():.4f}")
    assert len(cosines) == samples
    assert found.min() > 0.99 and found.median() > 0.9995  # the lowest are those of flipped experts
