"""Finds, without the weights, what would otherwise fail after the load."""
