import multiprocessing
import os

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from eagle3pipe.drafts.ops import plain
from eagle3pipe.drafts.ops.weights import Parameter
from eagle3pipe.settings.train import StepSettings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.training.optimizer import MOMENTS, WEIGHTS, RankExchange, assign_owners, orthogonalise
from eagle3pipe.training.step import TrainStep
from tests.drafts.models import (
    conversations,
    distance,
    from_speculators,
    make_batch,
    make_llama,
    make_mla,
    make_model,
    speculators_step,
)

LR = 0.01
optimizers = pytest.mark.parametrize("optimizer", ["adamw", "muon"])


def make_step(optimizer, make=make_llama, shift=0):
    model = make(train_head=True, fc_norm=True)
    model.fc.weight.data += shift
    return TrainStep(model, StepSettings(optimizer=optimizer, input_noise=0.05))


def saved(train_step, folder):
    folder.mkdir(exist_ok=True)
    train_step.optimizer.save(folder)
    return read(folder)


def read(folder):
    return load_file(folder / WEIGHTS) | load_file(folder / MOMENTS)


def identical(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@optimizers
def test_updates_equal_those_of_torchs_optimizers(optimizer, tmp_path):
    settings = StepSettings(optimizer=optimizer, weight_decay=0.3, max_grad_norm=0.5, input_noise=0)
    model = make_model(train_head=True)
    train_step = TrainStep(from_speculators(model), settings)
    start = saved(train_step, tmp_path / "start")
    parameters = {name: model.get_parameter(name) for name in train_step.weights.trained}
    head, norms = parameters["lm_head.weight"], [p for p in parameters.values() if p.ndim == 1]
    matrices = [p for p in parameters.values() if p.ndim == 2 and p is not head]
    theirs = [
        torch.optim.AdamW([{"params": [head]}, {"params": norms, "weight_decay": 0}], LR, weight_decay=0.3),
        torch.optim.AdamW(matrices, LR, weight_decay=0.3)
        if optimizer == "adamw"
        else torch.optim.Muon(matrices, LR, weight_decay=0.3, adjust_lr_fn="match_rms_adamw"),
    ]
    for step in range(3):
        assert train_step.step([conversations(step)], LR).grad_norm > settings.max_grad_norm
        model.zero_grad()
        speculators_step(model, conversations(step), settings)
        torch.nn.utils.clip_grad_norm_(parameters.values(), settings.max_grad_norm)
        for each in theirs:
            each.step()

    end = saved(train_step, tmp_path / "end")
    tolerance = 1e-3 if optimizer == "adamw" else 0.05  # torch's Muon iterates in bf16
    for name, parameter in parameters.items():
        assert distance(end[name] - start[name], parameter.detach() - start[name]) < tolerance, name


@pytest.mark.parametrize("shape", [(270, 300), (300, 270), (5, 5)])
def test_orthogonalising_acts_on_singular_values_alone(shape, monkeypatch):
    monkeypatch.setattr("eagle3pipe.training.optimizer.NARROWEST_BAND", 128)
    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(x / x.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert distance(orthogonalise(x, plain), left * values @ right) < 1e-10


@optimizers
def test_a_resumed_step_goes_on_bit_for_bit(optimizer, tmp_path):
    straight, resumed = make_step(optimizer), make_step(optimizer)
    for step in range(2):
        straight.step([conversations(step)], LR)
    straight.optimizer.save(tmp_path)
    resumed.optimizer.load(tmp_path)
    for step in range(2, 4):
        assert straight.step([conversations(step)], LR) == resumed.step([conversations(step)], LR)
    assert identical(saved(straight, tmp_path / "a"), saved(resumed, tmp_path / "b"))


@pytest.mark.parametrize("fault", ["states", "last_states", "unsupervised", "no batch"])
def test_a_useless_step_changes_nothing(fault, tmp_path):
    hit, spared = make_step("muon"), make_step("muon")
    bad = make_batch([[0, 0, 0]]) if fault == "unsupervised" else conversations(9)
    if fault.endswith("states"):
        getattr(bad, fault)[5, 0] = torch.inf
    for train_step in (hit, spared):
        train_step.step([conversations(0)], LR)
    assert hit.step([] if fault == "no batch" else [bad], LR).skipped
    for train_step in (hit, spared):
        assert not train_step.step([conversations(1)], LR).skipped
    assert identical(saved(hit, tmp_path / "a"), saved(spared, tmp_path / "b"))


def test_a_foreign_or_cut_checkpoint_is_refused(tmp_path):
    make_step("adamw").optimizer.save(tmp_path)
    with pytest.raises(Refusal, match="momentum"):
        make_step("muon").optimizer.load(tmp_path)
    other = TrainStep(make_llama(vocabulary=40, train_head=True), StepSettings(optimizer="adamw"))
    with pytest.raises(Refusal, match=r"lm_head\.weight has shape"):
        other.optimizer.load(tmp_path)
    os.truncate(tmp_path / MOMENTS, 5000)
    with pytest.raises(Refusal, match="damaged"):
        make_step("adamw").optimizer.load(tmp_path)


@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 64])
def test_every_row_has_one_owner_and_muon_is_spread(ranks):
    shapes = {f"matrix {i}": (20 + i, 30) for i in range(6)} | {"head": (50, 30), "norm": (30,)}
    parameters = {name: Parameter(torch.zeros(shape), torch.zeros(shape)) for name, shape in shapes.items()}
    whole = {name for name in shapes if name.startswith("matrix")}
    pieces = assign_owners(parameters, whole, ranks)
    for piece in pieces:
        piece.value.add_(1)
        assert 0 <= piece.owner < ranks
    assert all((parameter.value == 1).all() for parameter in parameters.values())
    owners = [piece.owner for piece in pieces if piece.name in whole]
    assert max(map(owners.count, owners)) == -(-len(whole) // ranks)


# Each step's micro-batches, by rank: uneven, none, without a row to score, and one that skips the step.
SCHEDULE = [([0], [1, 2]), ([3, 4], []), ([7], ["infinite"]), ([5, "unsupervised"], [6])]
TRAININGS = {"adamw": ("adamw", make_llama), "muon": ("muon", make_llama), "mla": ("muon", make_mla)}


def scheduled(entry):
    if entry == "unsupervised":
        return make_batch([[0, 0, 0]])
    batch = conversations(9 if entry == "infinite" else entry)
    if entry == "infinite":
        batch.states[5, 0] = torch.inf
    return batch


def exchange_in_bfloat16(rank):
    """As on a GPU: working weights in bf16, and gradients in float32."""
    grads = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))
    parameter = Parameter(torch.zeros(6, 5, dtype=torch.bfloat16), grads[rank].clone())
    exchange = RankExchange(assign_owners({"matrix": parameter}, set(), 2), ["matrix"])
    exchange.collect()
    exchange.update_and_broadcast(lambda piece: piece.value.copy_(piece.grad))
    assert torch.equal(parameter.value, grads[0].bfloat16() + grads[1].bfloat16())


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
    for name, training in TRAININGS.items():
        train_step = make_step(*training, shift=rank)  # rank 0's weights must win
        for step, entries in enumerate(SCHEDULE):
            if step == 2:
                train_step = make_step(*training)
                train_step.optimizer.load(folder / f"{name}-1")
            assert train_step.step(list(map(scheduled, entries[rank])), LR).skipped == (step == 2)
            saved(train_step, folder / f"{name}-{step}")
        loss = train_step.measure([conversations(10 + rank)]).loss
        (folder / f"{name}-loss-{rank}").write_text(repr(loss))
    exchange_in_bfloat16(rank)
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """The folder where two processes followed the schedule. They share one import of speculators."""
    folder = tmp_path_factory.mktemp("ranks")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["speculators.models.eagle3"])
    ranks = [context.Process(target=run_rank, args=(rank, folder), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(400)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    return folder


@pytest.mark.parametrize("training", TRAININGS)
@pytest.mark.parametrize("resumed", [False, True], ids=["from the start", "from their checkpoint"])
def test_one_rank_reaches_the_weights_of_two(two_ranks, training, resumed, tmp_path):
    train_step = make_step(*TRAININGS[training])
    if resumed:
        train_step.optimizer.load(two_ranks / f"{training}-0")
    for first, second in SCHEDULE[resumed:]:
        train_step.step(list(map(scheduled, first + second)), LR)

    one, two = saved(train_step, tmp_path), read(two_ranks / f"{training}-3")
    assert one.keys() == two.keys()
    assert max(distance(two[name], one[name]) for name in one) < 2e-5
    loss = train_step.measure([conversations(10), conversations(11)]).loss
    for rank in range(2):
        assert float((two_ranks / f"{training}-loss-{rank}").read_text()) == pytest.approx(loss, rel=1e-5)
