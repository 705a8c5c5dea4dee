from concurrent.futures import ThreadPoolExecutor

from eagle3pipe.samples import Tokens
from eagle3pipe.store.answers import Answer, Answers, CutOff


def test_answers_can_be_flushed_by_two_threads_while_more_come(tmp_path):
    answers, ids = Answers(tmp_path / "answers.sqlite"), [f"{number:032x}" for number in range(60)]
    with ThreadPoolExecutor(2) as threads:
        flushes = []
        for sample_id in ids:
            answers.add(sample_id, Answer([Tokens([1, 2], [0, 1])], CutOff.NO))
            flushes += [threads.submit(answers.flush) for _ in range(2)]
        for flush in flushes:
            flush.result()
    assert list(Answers(answers.path).ids()) == ids
