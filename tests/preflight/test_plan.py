"""The plan's figures, and the budget that is suggested for a small disk."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from eagle3pipe.data.chat.encoding import load_chat
from eagle3pipe.pipeline.artifacts import Artifacts
from eagle3pipe.pipeline.stages import Prepare
from eagle3pipe.plan.model_size import likely_weight_bytes
from eagle3pipe.plan.workload import SplitSize, long_sequence
from eagle3pipe.preflight.checks.plan import describe_steps
from eagle3pipe.samples import Tokens
from eagle3pipe.settings import Settings
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.store.answers import Answer, CutOff
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import read_json
from eagle3pipe.system.units import show_bytes
from scripts.benchmarks.packing import MIXES, StepSizes, draw_lengths
from tests import tiny
from tests.data.tiktoken_tokenizer import save_tiktoken_tokenizer
from tests.pipeline.runs import Job

BYTES_A_TOKEN = 4 * 64 * 2


@pytest.fixture
def job(bench):
    """90 training samples and 10 held out, each of which may grow to 128 tokens."""
    tiny.save_conversations(bench.data, 100)
    return bench.set(data__held_out=0.1, data__max_new_tokens=128, train__epochs=2)


def leave_free(bench, size):
    real = shutil.disk_usage
    bench.monkeypatch.setattr(shutil, "disk_usage", lambda path: real(path)._replace(free=size))


def test_tokens_bytes_and_rates_are_stated(job):
    checks = job.set(preflight__prefill_rate=20, preflight__decode_rate=20).run()
    plan, tokens = checks["plan"].message, 90 * 128
    size = f"{show_bytes(tokens * BYTES_A_TOKEN)} of shards, if every answer runs to its limit."
    assert plan.startswith(f"90 training samples: about 11,500 tokens and {size}")
    assert "downtime" not in plan.lower()  # there are no GPUs to give up
    assert "1 model load of about 30 s" in plan
    assert "extraction 11 min" in plan  # 12,800 tokens at 20 a second
    assert "assuming 20 tokens/s of prefill and 20 of generation" in plan
    assert f"{show_bytes(100 * 128 * BYTES_A_TOKEN)} for shards" in checks["disk"].message
    assert "for checkpoints" in checks["disk"].message


@pytest.mark.parametrize(
    ("placement", "words"),
    [
        ("alternate", r"take turns: about 6 rounds.*\n5 model loads "),
        ("together", r"12 rounds.*\n1 model load "),
    ],
)
def test_the_loads_that_a_budget_costs_are_stated(job, placement, words):
    """The second epoch begins with the round that is on the disk, and so without a load."""
    job.set(shards__disk_budget=(10 + 31) * 128 * BYTES_A_TOKEN, shards__placement=placement)
    plan = job.run()["plan"].message
    assert re.search(words, plan) and "Each later epoch prefills" in plan
    assert "Each later epoch" not in job.set(train__epochs=1).run()["plan"].message
    enough = re.search(r"shards.disk_budget=(\S+) would hold all shards", plan)[1]
    plan = job.set(train__epochs=2, shards__disk_budget=enough).run()["plan"].message
    assert "round" not in plan and "1 model load " in plan
    assert (
        "2 rounds"
        in job.set(
            train__epochs=1, shards__disk_budget=int(0.9 * Settings(**job.settings).shards.disk_budget)
        )
        .run()["plan"]
        .message
    )


def test_without_a_tokenizer_the_plan_goes_by_the_limits(job):
    (job.model / "tokenizer_config.json").unlink()
    plan = job.run()["plan"]
    assert (plan.status, "It needs the tokenizer" in plan.message) == ("skip", True)
    leave_free(job, 2 * 10**6)
    checks = job.set(data__max_samples=100).run()
    assert [id for id, check in checks.items() if check.status == "fail"] == ["tokenizer"]
    assert "Without the tokenizer, it assumes data.max_samples=100 prompts" in checks["plan"].message
    assert f"{show_bytes(90 * 128 * BYTES_A_TOKEN)} of shards" in checks["plan"].message
    assert (checks["disk"].status, "rough" in checks["disk"].message) == ("warn", True)


def test_without_the_data_the_plan_goes_by_the_limits(job):
    job.data.unlink()
    (job.folder / "run/samples").mkdir(parents=True)  # of other data, so that the run folder is asked too
    plan = job.set(evaluate__path="./absent.jsonl", evaluate__max_samples=7).run()["plan"]
    assert (plan.status, "set data.max_samples" in plan.message) == ("skip", True)
    checks = job.set(data__max_samples=50, data__responses="keep").run()
    assert [id for id, check in checks.items() if check.status == "fail"] == ["data"]
    assert "assumes data.max_samples=50 samples of data.max_length=128 tokens" in checks["plan"].message
    assert "45 training samples: about 5,760 tokens" in checks["plan"].message
    assert "\n8 evaluation prompts" in checks["plan"].message


def test_the_weights_size_is_worked_out_from_the_config(job):
    target = Artifacts(Settings(**job.settings)).target
    tensors = load_file(job.model / "model.safetensors")
    in_16_bits = 2 * sum(each.size for each in tensors.values())
    assert likely_weight_bytes(replace(target, weight_files={})) == pytest.approx(in_16_bits, rel=0.01)


def test_the_suggested_budget_passes_and_costs_what_was_said(job):
    tiny.save_conversations(job.data, 2000)
    leave_free(job, 30 * 10**6)
    disk = job.run()["disk"]
    assert disk.status == "fail"
    budget, rounds = re.search(r"shards.disk_budget=(\S+) \((about \d+ rounds)", disk.fix).groups()
    checks = job.set(shards__disk_budget=budget).run()
    assert checks["disk"].status == "pass"
    assert rounds in checks["plan"].message


def test_fp8_is_suggested_for_a_small_disk_and_halves_shards_and_rounds(job):
    tiny.save_conversations(job.data, 2000)
    leave_free(job, 100 * 10**6)
    size = show_bytes(1800 * 128 * 4 * 66 + 200 * 128 * BYTES_A_TOKEN)  # the evaluation prompts stay bfloat16
    assert "shards.dtype=fp8 halves" in job.run()["disk"].fix
    disk = job.set(shards__dtype="fp8").run()["disk"]
    assert disk.status == "pass" and f"{size} for shards" in disk.message
    plans = (job.set(shards__dtype=each, shards__disk_budget="20MB").run() for each in ("bfloat16", "fp8"))
    wide, narrow = (int(re.search(r"(\d+) rounds", each["plan"].message)[1]) for each in plans)
    assert narrow == pytest.approx(wide / 2, abs=2)


def test_prepared_samples_are_counted_without_reading_the_data_again(job):
    artifacts = Artifacts(Settings(**job.set(data__responses="keep").settings))
    Prepare(artifacts).work()
    job.data.unlink()
    job.remaining = ["fetch", "extract", "train"]
    checks = job.run()
    assert f"{len(artifacts.training_split.ids)} training samples: about" in checks["plan"].message
    assert {"tokenizer", "data"}.isdisjoint(checks)


def test_a_few_prompts_of_ones_own_do_not_count_as_the_most_allowed(job):
    prompts = tiny.save_conversations(job.folder / "prompts.jsonl", 5, seed=1)
    checks = job.set(evaluate__path=str(prompts), shards__disk_budget="1MB").run()
    assert "\n8 evaluation prompts" in checks["plan"].message  # with three that choose
    assert checks["disk"].status == "pass"


@pytest.mark.parametrize("count", [4, 5])
def test_the_plan_says_when_the_prompts_are_too_few_for_a_verdict(job, count):
    prompts = tiny.save_conversations(job.folder / "prompts.jsonl", count, seed=1)
    assert ("too few" in job.set(evaluate__path=str(prompts)).run()["plan"].message) == (count == 4)


@pytest.mark.parametrize(
    ("mix", "samples", "batch_tokens", "nproc", "fault", "better"),
    [
        ("uniform, 1k to 32k", 1000, 8192, 1, "never split", 32768),
        ("uniform, 1k to 32k", 1000, 65536, 8, "Ranks will idle", 262144),
        ("uniform, 300 to 4k", 2000, 262144, 8, "few steps", 65536),
    ],
)
def test_a_batch_that_does_not_suit_the_samples_is_warned_of(
    mix, samples, batch_tokens, nproc, fault, better
):
    lengths = draw_lengths(mix, 1000)
    split = SplitSize(samples, samples, sum(lengths) / 1000, long_sequence=long_sequence(lengths))
    message, fix = describe_steps(split, TrainSettings(batch_tokens=batch_tokens, nproc=nproc))
    assert fault in message
    assert fix.startswith("Raise train.batch_tokens" if better > batch_tokens else "Lower train.batch_tokens")
    assert describe_steps(split, TrainSettings(batch_tokens=better, nproc=nproc))[1] == ""


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("batch_tokens", "nproc"), [(8192, 1), (65536, 8), (262144, 8)])
def test_the_steps_and_their_warnings_agree_with_the_trainers_packing(mix, batch_tokens, nproc):
    lengths = draw_lengths(mix, 1000)
    split = SplitSize(1000, 1000, sum(lengths) / 1000, long_sequence=long_sequence(lengths))
    message, _ = describe_steps(split, TrainSettings(batch_tokens=batch_tokens, nproc=nproc, epochs=1))
    packed = StepSizes.of(lengths, batch_tokens, nproc)
    assert ("Steps exceed" in message) == (packed.tokens > 1.1 * batch_tokens)
    assert ("Ranks will idle" in message) == (packed.load < 0.85)
    bound, steps = re.search(r"takes (about|at most) ([\d,]+)", message).groups()
    steps, real = int(steps.replace(",", "")), sum(lengths) / packed.tokens
    assert steps >= real if bound == "at most" else steps == pytest.approx(real, rel=0.05, abs=1)


def test_stored_answers_are_not_counted_as_generation(job):
    job.set(preflight__prefill_rate=20, preflight__decode_rate=1, data__max_new_tokens=8)
    artifacts = Artifacts(Settings(**job.settings))
    Prepare(artifacts).work()
    for split in artifacts.splits:
        for sample in map(split.samples.get, split.ids):
            tokens = Tokens([*sample.input_ids, 5], [*sample.loss_mask, 1])
            split.answers.add(sample.id, Answer([tokens], CutOff.NO))
        split.answers.flush()

    def time(**changes):
        return re.search(r"extraction [^,(]+", job.set(**changes).run()["plan"].message)[0]

    assert time(data__max_length=512) == time(preflight__decode_rate=20)
    assert time(data__temperature=1) != time(preflight__decode_rate=1)


def test_no_budget_is_suggested_where_none_would_do(job):
    leave_free(job, 10**5)
    disk = job.run()["disk"]
    assert (disk.status, "disk_budget" in disk.fix) == ("fail", False)


def short_rows_then_conversations(bench):
    """The first 200 rows are tiny, and the others have three long turns."""
    tiny.save_conversations(bench.data, 200)
    rows = [{"turns": [f"{number} {'x' * 300}"] * 3} for number in range(200)]
    bench.data.write_text(bench.data.read_text() + "".join(json.dumps(row) + "\n" for row in rows))
    places = f"model.path={bench.model}", f"data.path={bench.data}", f"engine.handover_dir={bench.folder}"
    return Job(bench.folder / "run", *places, "data.max_length=2048", "data.max_samples=400", "until=extract")


def test_the_disk_is_checked_again_with_all_samples_before_anything_is_fetched(bench):
    job = short_rows_then_conversations(bench)
    leave_free(bench, 60 * 10**6)
    with job.opened() as run:
        assert run.run_stage("preflight") and run.run_stage("prepare")
        with pytest.raises(Refusal, match=r"all samples were prepared.*\n\ndisk: .*\nFix: .*disk_budget="):
            run.run_stage("fetch")
    stored = {check["id"]: check for check in read_json(job.folder / "preflight.json")["checks"]}
    assert (stored["disk"]["status"], stored["model"]["status"]) == ("fail", "pass")
    assert not job.artifacts().target.tensors.exists()
    with job.opened() as run, pytest.raises(Refusal, match="Preflight failed: disk"):
        run.run_stage("preflight")
    with job.but("preflight.waive=[disk]", "redo=prepare").opened() as run:
        assert all(map(run.run_stage, ["preflight", "prepare", "fetch"]))


def test_long_first_rows_do_not_stop_a_run_that_fits(bench):
    job = short_rows_then_conversations(bench).but("data.max_samples=2200")
    long = bench.data.read_text().splitlines(keepends=True)[200:]
    bench.data.write_text("".join(long) + tiny.save_conversations(bench.folder / "short", 2000).read_text())
    leave_free(bench, 300 * 10**6)
    with job.opened() as run:
        assert {check.id: check.status for check in run.checks}["disk"] == "warn"
        assert all(map(run.run_stage, ["preflight", "prepare", "fetch"]))
        assert {check.id: check.status for check in run.checks}["disk"] == "pass"


@pytest.mark.parametrize(
    "save_tokenizer", [tiny.save_tokenizer, save_tiktoken_tokenizer], ids=["kept", "rewritten"]
)
def test_later_turns_are_counted_as_extraction_would_make_them(bench, save_tokenizer):
    job = short_rows_then_conversations(bench).but("model.trust_remote_code=true", "data.max_new_tokens=40")
    (bench.model / "tokenizer.json").unlink()
    save_tokenizer(bench.model)
    job.run("until=prepare")
    at = job.artifacts()
    chat, tokens = load_chat(at.settings.model, at.target), 0
    answer = chat.encode("y" * 39 + "<|im_end|>")  # as long as an answer may be
    for sample in map(at.training_split.samples.get, at.training_split.ids):
        prompts = [chat.next_prompt(sample, [answer] * turn) for turn in range(3)]
        lengths = [len(prompt) + 40 for prompt in prompts if prompt]
        tokens += max(lengths) if save_tokenizer is tiny.save_tokenizer else sum(lengths)
    with job.opened() as run:
        plan = next(check.message for check in run.checks if check.id == "plan")
    planned = int(re.search(r"about ([\d,]+) tokens", plan)[1].replace(",", ""))
    assert planned == pytest.approx(tokens, rel=0.01)


def test_the_cache_is_counted_from_what_a_rank_really_holds(bench):
    kimi = {
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
    }
    kimi |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    bench.vllm(count=8).edit_json("config.json", n_routed_experts=384, first_k_dense_replace=1, **kimi)
    index = {"weight_map": {"norm.weight": "absent"}, "metadata": {"total_size": 594_200_000_000}}
    bench.edit_json("model.safetensors.index.json", **index)
    bench.set(engine__tensor_parallel_size=8, data__max_length=4096, preflight__waive=["all_reduce"])
    bench.set(hardware={"name": "far", "gpus": 8, "gpu_memory": "95GiB", "capability": "12.0"}).gpus(0)
    message = bench.set(engine__flags={"gpu_memory_utilization": 0.93}).run()["memory"].message
    assert "76.2 GB for weights" in message
    assert re.search(r"about 10\d,\d+ tokens, or 25 sequences of 4,096.$", message)
    message = bench.set(engine__flags={"kv_cache_memory_bytes": "1276160k"}).run()["memory"].message
    assert "about 10,000 tokens, or 2 sequences" in message
    assert bench.set(engine__flags={"kv_cache_memory_bytes": "100M"}).run()["memory"].status == "fail"
