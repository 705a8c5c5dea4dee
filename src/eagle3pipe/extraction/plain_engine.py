from eagle3pipe.extraction.answering import answer_first  # noqa: F401  MOVED
