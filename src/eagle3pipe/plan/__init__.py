"""The size and the time of the work that remains. Preflight puts them into words."""
