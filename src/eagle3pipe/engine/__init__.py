"""The server that holds the target, and our side of its protocol."""
