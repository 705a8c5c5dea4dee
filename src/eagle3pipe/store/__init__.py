"""The run folder: samples, answers, shards, rounds and trainings, as they lie on the disk."""
