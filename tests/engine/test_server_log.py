from pathlib import Path

import pytest

from eagle3pipe.engine.server_log import load_progress, root_cause, warm_up_step

# Real lines, less most stack frames: an import that vLLM got past, then a load on two ranks that failed.
FAILED_START = (Path(__file__).parent / "failed_start.log").read_text()
HARMLESS = FAILED_START[: FAILED_START.index("(APIServer")]
ENDING = FAILED_START[FAILED_START.index("(EngineCore") :]


def logged(process, *lines):
    return "".join(f"\x1b[0;36m({process} pid=7)\x1b[0;0m ERROR 01-31 12:00:00 [x.py:1] {s}\n" for s in lines)


def test_the_cause_is_neither_the_first_error_nor_the_last():
    assert "ModuleNotFoundError" in HARMLESS
    assert root_cause(FAILED_START) == (
        "ValueError: Following weights were not initialized from checkpoint: "
        "{'language_model.model.layers.3.input_layernorm.weight'}"
    )


@pytest.mark.parametrize(
    "error",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 102400",
        "AssertionError",
    ],
)
def test_the_rank_that_failed_first_is_heard_through_the_others(error):
    log = logged("Worker_TP3", "WorkerProc hit an exception.", "Traceback (most recent call last):")
    log += logged("Worker_TP0", "WorkerProc hit an exception.", "RuntimeError: NCCL error: remote exited")
    assert root_cause(HARMLESS + log + logged("Worker_TP3", error) + ENDING) == error


def test_a_refused_configuration_is_quoted_with_its_reason():
    log = (
        "Traceback (most recent call last):\n"
        "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
        "  Value error, heads (64) must be divisible by 6. [type=value_error, input_value=ArgsKwargs(...)]\n"
        "    For further information visit the pydantic docs\n"
    )
    assert root_cause(HARMLESS + log).endswith("VllmConfig Value error, heads (64) must be divisible by 6.")


@pytest.mark.parametrize(
    "line",
    [
        "main.py: error: unrecognized arguments: --nonsense",
        "python: Error while finding module specification for 'vllm.entrypoints.cli.main'",
        "Fatal Python error: Segmentation fault",
    ],
)
def test_failures_without_a_traceback(line):
    assert root_cause(f"{HARMLESS}{line}\neagle3pipe: the server ended with status 2.\n") == line


def test_a_worker_that_was_killed_is_not_blamed_on_an_old_error():
    cause = root_cause(HARMLESS + ENDING)
    assert "lack of memory" in cause
    assert "torchcodec" not in cause


def test_errors_from_before_a_successful_start_are_not_the_cause():
    assert "names no cause" in root_cause(HARMLESS + "INFO:     Application startup complete.\n")
    assert "names no cause" in root_cause("")


def test_load_progress_is_the_latest_count():
    line = "Loading safetensors checkpoint shards: {:3}% Completed | {}/64 [00:10<17:00, 17s/it]\n"
    assert load_progress(HARMLESS) is None
    assert load_progress(line.format(0, 0) + line.format(48, 31)) == (31, 64)
    assert load_progress(line.format(100, 64) + "Loading shards: 0% Completed | 0/1") == (64, 64)
    assert load_progress(FAILED_START) == (1, 1)


def test_the_step_of_the_warm_up_is_the_latest_that_the_log_names():
    log, steps = HARMLESS, []
    for line in (
        "",
        "Starting torch.compile",
        "torch.compile took 9.1 s",
        "Capturing CUDA graphs (FULL): 3%",
    ):
        steps.append(warm_up_step(log := log + logged("Worker_TP0", line)))
    assert steps == [None, "compiling the model", None, "capturing CUDA graphs"]
