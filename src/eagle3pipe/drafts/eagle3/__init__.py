"""EAGLE-3: one layer that drafts token by token, from the states of three of the target's layers.

Its kinds, `llama` and `mla`, differ only in their attention and their config. Each has one module for its
shape and config, which imports no torch, and one for its attention.
"""
