"""Draft models: EAGLE-3, its files for the servers, and the operations of its training step."""
