"""From datasets as people have them to the token ids and loss masks that the server would see.

`readers/` gives rows, `parsing/` makes conversations of them, and `chat/` tokenizes those. `convert.py` takes
one row through the last two, `sessions.py` merges rows that continue one another, and `prepare.py` stores
the samples.
"""
