"""The rounds, model loads, steps and time that a workload comes to. Nothing here reads a file."""

import math
import random
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean

from eagle3pipe.plan.rates import GenerationMode, Rates
from eagle3pipe.plan.rounds import Forecast, forecast_rounds
from eagle3pipe.plan.workload import SplitSize, Workload
from eagle3pipe.settings import Settings
from eagle3pipe.settings.train import TrainSettings
from eagle3pipe.training.packing import StepSizes

# In the extraction benchmark, answering first makes 3,371 tokens a second, and one pass 2,133. That pays for
# one more load of 18 minutes after 6.3 million tokens, of which about five sixths are answers.
ANSWER_FIRST_TOKENS = 5_000_000
_HEADROOM = 1.02  # of a budget over its shards, since the scheduler keeps 1% free
_MOST_PACKED = 5000  # sequences


@dataclass(frozen=True)
class Estimate:
    """The remaining work. Times are in seconds."""

    mode: GenerationMode
    forecast: Forecast
    extracts: bool
    loads: int
    loading: float
    generation: float
    prefill: float
    training: float
    overlap: float  # of extraction and training, where they run at the same time

    @property
    def total(self) -> float:
        return self.loading + self.generation + self.prefill + self.training - self.overlap

    @property
    def downtime(self) -> float:
        """How long the run has the GPUs."""
        return self.total - self.generation if self.mode == "answer_urls" else self.total


def estimate(workload: Workload, rates: Rates, settings: Settings) -> Estimate:
    mode = generation_mode(workload, settings)
    forecast = _forecast(workload, settings)
    to_train = max(workload.tokens_in_all_steps(settings.train) - workload.trained_tokens, 0)
    training = to_train / rates.training.value if workload.needs_training else 0

    pending = any(split.pending_tokens for split in workload.splits)
    extracts = "extract" in workload.stages and (pending or forecast.rounds > 1)
    generated = prefilled = 0.0
    if extracts:
        share = _share_extracted(workload, settings)
        prefilled = workload.evaluation.pending_tokens + workload.training.pending_tokens * share
        generated = _tokens_to_generate(workload)
        if mode == "one_pass":  # only the extracted samples are answered, and answers need no prefill
            generated = workload.evaluation.tokens_to_generate + workload.training.tokens_to_generate * share
            prefilled -= generated
        later_epochs = (settings.train.epochs - 1) * forecast.left / forecast.rounds
        prefilled += min(later_epochs * forecast.rebuilt * workload.training.tokens, to_train)
    generation = generated / rates.decode.value
    prefill = prefilled / rates.prefill.value

    overlap = 0.0
    if settings.runs_together:  # in all rounds but one
        in_engine = prefill + generation if mode == "one_pass" else prefill
        overlap = min(in_engine, training) * (1 - 1 / forecast.left)

    loads = 0
    if extracts and not settings.engine.urls:
        loads += _extraction_loads(workload, settings, mode, forecast)
    if "evaluate" in workload.stages and settings.evaluate.serve:
        loads += 2  # with the draft, and without
    loading = loads * rates.load_seconds
    return Estimate(mode, forecast, extracts, loads, loading, generation, prefill, training, overlap)


def generation_mode(workload: Workload, settings: Settings) -> GenerationMode:
    """Who writes the answers that are missing."""
    engine = settings.engine
    tokens = _tokens_to_generate(workload)
    if "extract" not in workload.stages or not tokens:
        return "one_pass"
    if engine.answer_urls:
        return "answer_urls"
    if engine.backend != "vllm" or engine.urls:
        return "one_pass"
    if workload.rounds_extracted and _forecast(workload, settings).rounds > 1:
        return "one_pass"  # the train stage extracts the later rounds
    if engine.answer_first != "auto":
        return "plain" if engine.answer_first else "one_pass"
    # A model that is loaded is never given up for the other mode.
    if workload.plain_server_is_loaded:
        return "plain"
    if workload.engine_is_loaded:
        return "one_pass"
    needs_all_answers = workload.trained or _share_extracted(workload, settings) == 1
    return "plain" if needs_all_answers and tokens >= ANSWER_FIRST_TOKENS else "one_pass"


def _tokens_to_generate(workload: Workload) -> float:
    return sum(split.tokens_to_generate for split in workload.splits)


def _forecast(workload: Workload, settings: Settings) -> Forecast:
    """A budget that is too small counts as one round; the `disk` check reports it."""
    forecast = forecast_rounds(workload, settings) if workload.needs_training else None
    return forecast or Forecast()


def _share_extracted(workload: Workload, settings: Settings) -> float:
    """The share of the training samples that is extracted. Under a budget, max_steps may end a run early."""
    budget = settings.shards.disk_budget
    training = workload.training
    if workload.trained:
        return 0
    if budget is None or not training.samples:
        return 1
    reached = workload.tokens_in_all_steps(settings.train) * training.token_bytes + budget
    return min(reached / training.total_bytes, 1)


def _extraction_loads(
    workload: Workload, settings: Settings, mode: GenerationMode, forecast: Forecast
) -> int:
    loads = 1 if settings.engine_stays else max(forecast.with_engine, 1)
    if mode == "plain":
        return loads if workload.plain_server_is_loaded else loads + 1
    return loads - 1 if workload.engine_is_loaded else loads


def budget_for_one_round(workload: Workload, settings: Settings) -> float:
    """The disk budget that holds all shards at once, rounded up to two digits."""
    parts = 2 if settings.runs_together else 1  # a round then gets half of the room
    size = (parts * workload.training.total_bytes + workload.evaluation.total_bytes) * _HEADROOM**parts
    unit = 10.0 ** (math.floor(math.log10(size)) - 1)
    return math.ceil(size / unit) * unit


def with_budget(settings: Settings, budget: float) -> Settings:
    shards = settings.shards.model_copy(update={"disk_budget": int(budget)})
    return settings.model_copy(update={"shards": shards})


def estimate_steps(training: SplitSize, train: TrainSettings) -> tuple[int, StepSizes]:
    """The steps of all epochs and their sizes, by the trainer's own packing.

    Answers of unknown length count as half their limit, so that too few steps show early.
    """
    tokens = training.with_shorter_answers(0.5).tokens
    sequences = min(max(round(tokens / fmean(training.lengths)), 1), _MOST_PACKED)
    shuffled = random.Random(0).sample(training.lengths, len(training.lengths))
    lengths = list(islice(cycle(shuffled), sequences))
    sizes = StepSizes.of(lengths, train.batch_tokens, train.nproc * train.nnodes)
    return math.ceil(tokens / max(sizes.tokens, 1)) * train.epochs, sizes
