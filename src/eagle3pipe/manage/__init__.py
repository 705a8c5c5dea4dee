"""The commands that look at a run folder or tend it, a file for each."""
