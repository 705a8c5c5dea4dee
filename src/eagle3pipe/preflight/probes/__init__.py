"""Programs that preflight runs as children, also in the engine's interpreter, which lacks this package."""
