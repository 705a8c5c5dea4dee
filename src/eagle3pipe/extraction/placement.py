"""Whether engine and trainer have devices of their own."""

from eagle3pipe.settings import Settings


def runs_together(settings: Settings) -> bool:
    """Under a disk budget they then work at the same time. Otherwise they take turns."""
    if settings.shards.placement != "auto":
        return settings.shards.placement == "together"
    engine, train = settings.engine.devices, settings.train.devices
    apart = engine is not None and train is not None and not set(engine) & set(train)
    return apart or bool(settings.engine.urls)
