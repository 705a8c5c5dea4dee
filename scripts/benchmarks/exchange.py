"""What the ranks send in a step and when, and the share of a step that this and the optimizer take.

    python -m scripts.benchmarks.exchange trace [--kinds llama mla] [--keep FOLDER]
    python -m scripts.benchmarks.exchange share [--kinds llama mla] [--rates 22 41]

The drafts are those of the Kimi preset and of its fine-tune, with Muon; without a GPU they are small.

`trace` runs two ranks, counts the bytes of their collectives, and reads the overlap from the profiler's
trace. Where they must share one card, that shows the order of the work and nothing of its speed.

`share` times one rank's work on one card, and adds what eight would send over links of the given rates.
"""

import argparse
import json
import os
import statistics
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import torch.distributed as dist

from eagle3pipe.settings.train import StepSettings
from eagle3pipe.system.processes import LOOPBACK
from eagle3pipe.training.optimizer import RankExchange, assign_owners
from eagle3pipe.training.step import TrainStep
from scripts.benchmarks import mla_step as benchmark_mla_step
from scripts.benchmarks.step import GPU, LR, REDUCED, TOKENS, make_batch, make_model, now, release, timed
from tests.drafts.models import from_speculators

RANKS, SUPERVISED, REPEATS = 8, 0.9, 5
MICRO_BATCHES = (1, 2, 4, 8)  # of each rank in a step


class Afterwards(RankExchange):
    """For comparison: float32 gradients after the backward pass, and the weights after all updates."""

    def send(self, complete):
        if complete >= {piece.name for piece in self._by_gradient}:
            super().send(complete)

    def to_send(self, piece):
        return piece.grad

    def update_and_broadcast(self, update):
        for piece in self._by_update:
            if piece.owner == self.rank:
                update(piece)
        super().update_and_broadcast(lambda _: None)


def make_step(kind):
    if kind == "mla":
        return benchmark_mla_step.make_step(optimizer="muon", ttt_steps=4)
    release()
    model = make_model(REDUCED, fc_norm=True)
    model.lm_head.requires_grad_(False)
    return TrainStep(from_speculators(model), StepSettings())


def read_trace(path):
    """The reductions of gradients that were started in the backward pass, all of them, and the share of that
    pass's work during which one was running."""
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]

    def span(chosen):
        return min(each["ts"] for each in chosen), max(each["ts"] + each["dur"] for each in chosen)

    work = [event for event in events if event["name"].startswith("autograd::engine::evaluate_function")]
    began, ended = span(work)
    calls = [event for event in events if event["name"] == "c10d::reduce_"]
    sending = [event for event in events if event["name"] == "gloo:reduce"]
    if kernels := [event for event in events if event.get("cat") == "kernel"]:  # they run after their launch
        launches = (event for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver"))
        launched = {each["args"].get("correlation") for each in launches if began <= each["ts"] <= ended}
        sending = [each for each in kernels if "nccl" in each["name"] and "_Reduce_" in each["name"]]
        work = [each for each in kernels if each["args"]["correlation"] in launched and each not in sending]

    def shared(a, b):
        return max(min(a["ts"] + a["dur"], b["ts"] + b["dur"]) - max(a["ts"], b["ts"]), 0)

    beside = sum(min(sum(shared(a, b) for b in sending), a["dur"]) for a in work)
    assert len(sending) == len(calls), "the trace lacks some reductions"
    return sum(call["ts"] < ended for call in calls), len(calls), beside / sum(each["dur"] for each in work)


def traced_step(train_step, batch, path):
    """The bytes given to each kind of collective."""
    sent = Counter()

    def counting(name, collective):
        def count(tensor, *arguments, **options):
            sent[name] += tensor.nbytes
            return collective(tensor, *arguments, **options)

        return count

    with ExitStack() as stack:
        for name in ("reduce", "broadcast", "all_reduce"):
            stack.enter_context(patch.object(dist, name, counting(name, getattr(dist, name))))
        profile = stack.enter_context(torch.profiler.profile())
        assert not train_step.step([batch], LR).skipped
        if GPU:
            torch.cuda.synchronize()
    profile.export_chrome_trace(str(path))
    return sent


def trace_rank(rank, kinds, meeting, folder):
    os.environ |= LOOPBACK
    if torch.cuda.device_count() == 1:  # NCCL lets ranks share a card only if they seem to be on two hosts
        os.environ |= {"NCCL_HOSTID": f"host-of-{rank}", "NCCL_IB_DISABLE": "1"}
    if GPU:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl" if GPU else "gloo", meeting.as_uri(), rank=rank, world_size=2)
    batch = make_batch(SUPERVISED)
    for kind in kinds:
        train_step = make_step(kind)
        optimizer = train_step.optimizer
        train_step.step([batch], LR)  # compiles the kernels
        for name, way in {"ours": RankExchange, "afterwards": Afterwards}.items():
            optimizer.exchange = way(optimizer.pieces, train_step.weights.completion_order())
            sent = traced_step(train_step, batch, path := folder / f"{kind}-{name}-{rank}.json")
            early, count, beside = read_trace(path)
            sizes = " | ".join(f"{size:,}" for size in (sent["reduce"], sent["broadcast"], sent.total()))
            print(f"| {kind} | {name} | {rank} | {sizes} | {early} of {count} | {beside:.0%} |", flush=True)
        del train_step, optimizer
    dist.destroy_process_group()


def trace(arguments):
    print("| draft | exchange | rank | bytes of gradients | of weights | in all |", end=" ")
    print("reductions started in the backward pass | of that pass, beside one |\n" + "| --- " * 8 + "|")
    with TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        torch.multiprocessing.spawn(trace_rank, (arguments.kinds, Path(scratch, "meeting"), folder), nprocs=2)


def head_starts(train_step, batch):
    """Seconds from when each gradient is complete to the end of the backward pass."""

    def once():
        marks = {}

        def note(complete):
            marks.update(dict.fromkeys(complete - marks.keys(), now()))

        with patch.object(train_step.optimizer.exchange, "send", note):
            train_step.backward([batch])
        end = marks["norm.weight"]  # a norm's is sent only after the pass
        return {name: at.elapsed_time(end) / 1e3 if GPU else end - at for name, at in marks.items()}

    runs = [once() for _ in range(REPEATS)]
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def updated_at(train_step):
    """The pieces that eight ranks would have, each with the second at which its owner is done with it."""
    optimizer, busy, done = train_step.optimizer, [0.0] * RANKS, []
    whole = {piece.name: piece for piece in optimizer.pieces}
    pieces = assign_owners(optimizer.parameters, optimizer.by_muon, RANKS)
    for piece in sorted(pieces, key=lambda each: each.due):
        same = whole[piece.name]  # with Muon and a frozen head, nothing is cut
        busy[piece.owner] += timed(lambda same=same: optimizer.update_piece(same, 1.0, LR), REPEATS)[0]
        done.append((piece, busy[piece.owner]))
    return done


def arrival(transfers, rate):
    """Of the last of these, each a time at which it can start and a size. A ring carries one at a time."""
    free = -float("inf")
    for ready, size in transfers:
        free = max(free, ready) + size / rate
    return free


def share(arguments):
    batch, rows = make_batch(SUPERVISED), []
    for kind in arguments.kinds:
        train_step = make_step(kind)
        train_step.step([batch], LR)
        trained, order = train_step.weights.trained, train_step.weights.completion_order()
        passes = timed(lambda train_step=train_step: train_step.backward([batch], upcoming=batch), REPEATS)[0]
        ahead, updated = head_starts(train_step, batch), updated_at(train_step)
        busiest = max(done for _, done in updated)
        print(
            f"{kind}: forward and backward over {TOKENS:,} tokens {1e3 * passes:.1f} ms; the first gradient "
            f"is complete {1e3 * max(ahead.values()):.1f} ms before their end; the busiest of {RANKS} ranks' "
            f"updates {1e3 * busiest:.1f} ms.",
            flush=True,
        )
        for slower in arguments.slower:
            for rate in arguments.rates:
                gradients = [(-slower * ahead[name], trained[name].value.nbytes) for name in order]
                weights = [(slower * done, piece.value.nbytes) for piece, done in updated]
                everything = sum(each.grad.nbytes + each.value.nbytes for each in trained.values())
                for name, rest in {
                    "afterwards": slower * busiest + everything / (rate * 1e9),
                    "ours": arrival(gradients, rate * 1e9) + arrival(weights, rate * 1e9),
                }.items():
                    shares = (f"{rest / (rest + count * slower * passes):.1%}" for count in MICRO_BATCHES)
                    rows.append([kind, f"{slower:g}x", f"{rate:g}", name, f"{1e3 * rest:.0f}", *shares])
        del train_step, trained, updated
    batches = [f"share at {RANKS * TOKENS * count:,}" for count in MICRO_BATCHES]
    header = ["draft", "card slower", "GB/s", "exchange", "ms beyond the passes", *batches]
    print("", *(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["trace", "share"])
    parser.add_argument("--kinds", nargs="+", choices=["llama", "mla"], default=["llama", "mla"])
    parser.add_argument("--keep", type=Path, help="a folder for the traces, which ui.perfetto.dev shows")
    parser.add_argument("--rates", type=float, nargs="+", default=[22, 41], help="bus bandwidths in GB/s")
    parser.add_argument("--slower", type=float, nargs="+", default=[1, 2], help="cards, than this one")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU'}, torch {torch.__version__}", flush=True)
    {"trace": trace, "share": share}[arguments.what](arguments)


if __name__ == "__main__":
    main()
