"""From a conversation to token ids and a loss mask, by the target's own tokenizer and chat template."""
