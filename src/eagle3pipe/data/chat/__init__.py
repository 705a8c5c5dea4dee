"""From a conversation to token ids and a loss mask, by the target's own tokenizer and chat template."""

# ruff: noqa: I001
from eagle3pipe.data.chat.encoding import Chat  # noqa: F401  MOVED
from eagle3pipe.data.chat.encoding import load_chat  # noqa: F401  MOVED
from eagle3pipe.data.chat.rewriting import with_placeholders as script_of  # noqa: F401  MOVED
