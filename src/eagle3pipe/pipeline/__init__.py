"""The stages put together over one run folder."""
