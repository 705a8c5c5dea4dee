"""How many tokens the draft gets accepted."""
