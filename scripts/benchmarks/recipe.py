"""Accepted tokens per draft after equal training time: our default recipe against speculators' default.

    python -m flows.train +model=smollm2_135m data.path=... run.dir=RUN until=extract
    python -m scripts.benchmarks.recipe RUN [--set train.loss=kl_div draft.input_norm=joint]

Both sides get the same batches, draft vocabulary and layer size, and a linear schedule that ends with
their time. speculators' side is its own forward pass, loss, initialisation and optimizers, with the
defaults of its command line; only its loop is replaced, which needs a GPU. On a CPU both sides work in
float32 and are given CPU seconds, so that other programs do not count.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
import yaml
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.train.config.schema import OptimizerArgs
from speculators.train.optimizers import build_optimizers

from eagle3pipe.drafts.eagle3.batch import Batch
from eagle3pipe.drafts.eagle3.draft import Draft, DraftSpec, checkpoint_weights, first_weights
from eagle3pipe.drafts.eagle3.kinds import shape_of
from eagle3pipe.drafts.eagle3.model import DraftModel
from eagle3pipe.evaluation.figures import MOST_DRAFT_TOKENS, summarise
from eagle3pipe.evaluation.replay import replay_sequence
from eagle3pipe.settings.train import DraftSettings, TrainSettings
from eagle3pipe.store.record import RunRecord
from eagle3pipe.store.rounds import Round
from eagle3pipe.store.samples import SampleSet
from eagle3pipe.store.shards import ShardStore
from eagle3pipe.target.resolve import stored_target
from eagle3pipe.target.weights import TargetTensors
from eagle3pipe.training.loader import Loader
from eagle3pipe.training.packing import learning_rate, plan_steps, row_tokens
from eagle3pipe.training.start import choose_vocabulary
from eagle3pipe.training.step import TrainStep
from tests.drafts.models import as_speculators, from_speculators

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
clock = time.monotonic if DEVICE.type == "cuda" else time.process_time


class Data:
    def __init__(self, run: Path) -> None:
        record = RunRecord.load(run)
        roles = ("target", "shards", "samples", "evaluation_shards", "prompts")
        folders = {role: found for role in roles if (found := record.artifact(role))}
        if len(folders) < len(roles):
            raise SystemExit(f"{run} has no shards. Run the pipeline there with until=extract.")
        self.target = stored_target(folders["target"])
        self.frozen = TargetTensors.load(self.target)
        self.store, self.held_out = (
            ShardStore.open(folders["shards"]),
            ShardStore.open(folders["evaluation_shards"]),
        )
        self.located = self.store.locate(SampleSet(folders["samples"]).ids(False))
        self.held_out_ids = SampleSet(folders["prompts"]).ids(True)
        self.tokens = sum(map(row_tokens, self.located.values()))

    def spec(self, draft: DraftSettings) -> DraftSpec:
        shape = shape_of(draft, self.target)
        token_ids = choose_vocabulary(self.store, self.located, shape.vocab_size, self.target.vocab_size)
        return DraftSpec(shape, self.store.layout.draft_layers, token_ids)


@dataclass(frozen=True)
class Side:
    step: Callable[[list[Batch], float], Any]  # given the share of the time that is used
    trained: Callable[[], DraftModel]


def ours(data: Data, train: TrainSettings, draft: DraftSettings) -> Side:
    spec, width = data.spec(draft), data.target.hidden_size

    def model_of(weights: dict[str, torch.Tensor]) -> DraftModel:
        return spec.build(data.target, data.frozen, weights, train.train_head)

    train_step = TrainStep(model_of(first_weights(spec.shape, data.frozen, train.seed)), train, DEVICE)

    def trained() -> DraftModel:
        with TemporaryDirectory() as folder:
            train_step.optimizer.save(Path(folder))
            return model_of(checkpoint_weights(Path(folder)))

    return Side(lambda batches, done: train_step.step(batches, learning_rate(train, width, done)), trained)


def theirs(data: Data, train: TrainSettings, draft: DraftSettings) -> Side:
    target, on_gpu = data.target.text_config, DEVICE.type == "cuda"
    spec = data.spec(
        DraftSettings(
            vocab_size=draft.vocab_size,
            rope_theta=(target.get("rope_parameters") or target)["rope_theta"],
            input_norm="joint",
            norm_before_residual=True,
            norm_output=True,
        )
    )
    config = spec.shape.speculators_config(data.target, spec.layer_ids)
    config.transformer_layer_config.initializer_range = target["initializer_range"]
    torch.manual_seed(train.seed)
    initial = Eagle3DraftModel(config).state_dict()
    names = spec.shape.tensors(data.target.hidden_size).keys() - {"lm_head.weight"}
    tensors = spec.tensors({name: initial[name] for name in names}, data.frozen)
    of_target = {
        "verifier_norm.weight": data.frozen.norm,
        "verifier_lm_head.weight": tensors["lm_head.weight"],
    }
    model = as_speculators(config, tensors | of_target)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in names)
    model.to(DEVICE, torch.float32).train()
    defaults = OptimizerArgs()
    optimizers = build_optimizers(model, SimpleNamespace(**defaults.model_dump() | {"muon_lr": defaults.lr}))
    schedule = TrainSettings(lr=defaults.lr, warmup=0.01)
    loss_config = resolve_loss_config("kl_div", "fused" if on_gpu else "eager")

    def step(batches: list[Batch], done: float) -> None:
        model.zero_grad()
        for batch in batches:
            lengths = torch.tensor(batch.lengths)
            inputs = {
                "hidden_states": batch.states.float(),
                "verifier_last_hidden_states": batch.last_states.float(),
                "input_ids": batch.input_ids,
                "loss_mask": batch.loss_mask,
                "document_ids": torch.arange(len(lengths)).repeat_interleave(lengths),
                "position_ids": torch.cat([1 + torch.arange(length) for length in batch.lengths]),
            }
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=on_gpu):
                row = {name: tensor[None].to(DEVICE) for name, tensor in inputs.items()}
                loss = model(**row, loss_config=loss_config)[1]
            (loss / len(batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(schedule, data.target.hidden_size, done)
            optimizer.step()

    return Side(step, lambda: from_speculators(model))


def train_for(side: Side, data: Data, train: TrainSettings, seconds: float) -> tuple[int, int]:
    """The steps taken, and their tokens."""
    loader, endless = Loader(data.store, pinned=False), Round(0, 0, 10**6, sorted(data.located), 0, 1)
    used, steps, tokens = 0.0, 0, 0
    for step in plan_steps(endless, data.located, train):
        batches = [loader.read(row)[0] for row in step.rows]
        began = clock()
        side.step(batches, (used + used / max(steps, 1) / 2) / seconds)
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        used, steps = used + clock() - began, steps + 1
        tokens += sum(map(row_tokens, step.rows))
        if used >= seconds:
            break
    return steps, tokens


def measure(side: Side, data: Data) -> dict[str, Any]:
    model = side.trained().to(DEVICE, torch.float32).eval()
    sequences = data.held_out.sequences(data.held_out_ids)
    draft = Draft({}, model)
    return summarise(
        [answer for each in sequences for answer in replay_sequence(draft, each, MOST_DRAFT_TOKENS)], 3
    )


def settings_of(assignments: list[str]) -> tuple[TrainSettings, DraftSettings]:
    sections: dict[str, dict[str, Any]] = {"train": {}, "draft": {}}
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        section, _, key = name.partition(".")
        sections[section][key] = yaml.safe_load(value)
    return TrainSettings(**sections["train"]), DraftSettings(**sections["draft"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path, help="a run folder whose shards are extracted")
    parser.add_argument("--seconds", type=float, default=180, help="of training, for each side and seed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--vocab-size", type=int, default=4096, help="of both drafts")
    parser.add_argument("--batch-tokens", type=int, default=1024, help="of both sides")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="changes to our side")
    arguments = parser.parse_args()
    shared = [f"draft.vocab_size={arguments.vocab_size}", f"train.batch_tokens={arguments.batch_tokens}"]
    (train, draft), data = settings_of([*shared, *arguments.set]), Data(arguments.run)
    print(f"{len(data.located):,} samples, {data.tokens:,} tokens; {arguments.seconds:g} s on {DEVICE}\n")
    print(
        "| recipe | seed | steps | epochs | accepted per draft | 95% interval |" + "\n" + "| --- " * 6 + "|"
    )
    accepted: dict[str, list[float]] = {"speculators": [], "eagle3pipe": []}
    for seed in arguments.seeds:
        seeded = train.model_copy(update={"seed": seed})
        for name, start in zip(accepted, (theirs, ours), strict=True):
            side = start(data, seeded, draft)
            steps, tokens = train_for(side, data, seeded, arguments.seconds)
            figures = measure(side, data)
            accepted[name].append(figures["acceptance_length"] - 1)
            interval = " to ".join(f"{end - 1:.2f}" for end in figures["confidence_interval"])
            cells = name, seed, steps, f"{tokens / data.tokens:.1f}", f"{accepted[name][-1]:.3f}", interval
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    ratio = mean(accepted["eagle3pipe"]) / mean(accepted["speculators"])
    print(f"\nRatio {ratio:.2f}, on {figures['samples']} held-out prompts of {figures['tokens']:,} tokens.")


if __name__ == "__main__":
    main()
