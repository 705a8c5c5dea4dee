"""General prompts that join the user's."""

import pytest

from eagle3pipe.system.errors import Refusal

OWN = [{"prompt": f"own {number}"} for number in range(50)]


@pytest.fixture
def prepare(chatml):
    def prepare(general=None, **settings):
        path = general and str(chatml.write(general))
        samples = chatml(OWN, responses="generate", max_samples=40, general_path=path, **settings)
        return [(sample.id, sample.held_out) for sample in samples]

    return prepare


def test_they_come_on_top_of_the_users_samples_and_are_never_held_out(prepare):
    own, some, more = (prepare(general_share=share) for share in (0, 0.2, 0.5))
    trained = sum(not held for _, held in own)
    assert (len(some), len(more)) == (40 + round(trained / 4), 40 + trained)
    assert more[:40] == own and more[: len(some)] == some
    assert not any(held for _, held in more[40:])


def test_a_held_out_prompt_does_not_come_back_among_them(prepare, caplog):
    """As a longer conversation, it would be another sample with the same first prompt."""
    roles = ("user", "assistant", "user", "assistant")
    longer = [{"messages": [{"role": role, "content": row["prompt"]} for role in roles]} for row in OWN[:40]]
    own, mixed = prepare(), prepare([{"messages": []}, *longer], general_share=0.9)
    trained = sum(not held for _, held in own)
    assert len(mixed) == 40 + trained
    assert f"gives only {trained} of the {9 * trained} general prompts" in caplog.text


def test_a_dataset_without_any_is_refused(prepare):
    with pytest.raises(Refusal, match=r"general_path=.* gives no general prompt.*:1: .*general_share=0"):
        prepare([{"messages": []}], general_share=0.2)
