"""From a row to a conversation, or to the token ids that it holds. A new log layout goes into `logs.py`."""
