"""From shards to a trained draft. `launch` starts the ranks, and each of them runs `loop`."""
