"""The checks, by subject. Each takes a `PreflightContext`, and returns a `Finding` or yields several."""
