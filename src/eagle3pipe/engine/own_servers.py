"""A run's two resident servers: the engine that extracts, and the plain vLLM that may answer before it."""

from collections.abc import Iterator
from contextlib import contextmanager

from eagle3pipe.engine.backends import launch_for
from eagle3pipe.engine.registry import Resident
from eagle3pipe.engine.resident import find_engine, release, use_engine
from eagle3pipe.engine.vllm import answering_launch
from eagle3pipe.settings import Settings
from eagle3pipe.target.facts import Target
from eagle3pipe.target.resolve import require_unchanged
from eagle3pipe.target.weights import download_weights


@contextmanager
def taking_turns(
    settings: Settings, target: Target, answering: bool, counted: bool = True
) -> Iterator[Resident]:
    """Start or attach to one of them, after stopping the other. A `counted` load is noted in the run."""
    launches = [launch_for(settings, target)]
    if settings.engine.backend == "vllm":
        launches.append(answering_launch(settings, target))
    launch = launches.pop(answering)
    if find_engine(launch, target) is None:
        download_weights(target)  # only a moved run folder has anything left to fetch here
        require_unchanged(target)
        for other in filter(None, (find_engine(each, target) for each in launches)):
            release(other)
    with use_engine(launch, target, settings.engine, settings.run_dir if counted else None) as server:
        yield server
