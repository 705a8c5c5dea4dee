"""Prefect flows, the Hydra entry point and the command line."""
