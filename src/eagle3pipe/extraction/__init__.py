"""From samples to shards, through an engine."""
