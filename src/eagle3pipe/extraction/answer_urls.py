from eagle3pipe.extraction.answering import answer_from_urls as have_answers_written  # noqa: F401  MOVED
