"""A Prefect deployment, so that a run can be started from the UI with overrides."""

from pathlib import Path

from prefect import flow, get_client
from prefect.runtime import flow_run
from prefect.states import Failed, State

from eagle3pipe.system.errors import Explained
from flows.config import load_settings
from flows.console import plain
from flows.invocation import conclude, open_run
from flows.pipeline import FLOW_NAME, Outcome, run_name, run_stages


@flow(name=FLOW_NAME, persist_result=False)
def train(overrides: list[str], config_dir: str | None = None) -> State:
    """Run or resume the pipeline.

    Args:
        overrides: As on the command line, one to an item, such as "+model=kimi_k25" and "train.lr=1e-4".
        config_dir: A folder with your own presets.
    """
    state = None
    try:
        settings = load_settings(overrides, Path(config_dir) if config_dir else None)
        with get_client(sync_client=True) as client:
            client.update_flow_run(flow_run.id, name=run_name(settings.model_name))
        presets = ["--config-dir", config_dir] if config_dir else []
        with open_run(settings, arguments=["train", *overrides, *presets]) as (run, notifier):
            outcome = Outcome()
            state = run_stages(run, outcome)
            conclude(run, notifier, outcome.stage, outcome.error)
    except (Explained, KeyboardInterrupt) as error:
        return state if state and not state.is_completed() else Failed(message=plain(str(error)))
    return state


def serve(overrides: list[str], config_dir: Path | None) -> None:
    """Offer the deployment until stopped. Its runs are children of this process, one at a time."""
    from prefect.types.entrypoint import EntrypointType

    train.serve(
        name="train",
        parameters={"overrides": overrides, "config_dir": config_dir and str(config_dir.absolute())},
        limit=1,
        print_starting_message=False,
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
