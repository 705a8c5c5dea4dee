"""Draft models: a folder for each kind, and what the kinds share."""
