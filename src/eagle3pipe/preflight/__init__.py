"""Finds, without the weights, what would otherwise fail after the load.

A new check is a function in `checks/`, an entry in `catalogue.py` and a row in docs/preflight.md.
"""
