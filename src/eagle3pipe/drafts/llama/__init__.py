"""The draft of one Llama layer, in speculators' format."""
