import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eagle3pipe.store import ids as module
from eagle3pipe.store.ids import SampleIds
from eagle3pipe.store.rounds import Round, publish_round, read_round, round_path
from eagle3pipe.system.errors import Refusal
from eagle3pipe.system.files import fingerprint, read_json, write_json

# Few different bytes, so that ids share their beginnings and end in zeros.
ids = st.lists(st.lists(st.sampled_from(["00", "ff"]), min_size=16, max_size=16).map("".join), unique=True)


@pytest.fixture(autouse=True, scope="module")
def _small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_AT_ONCE", 3)
        yield


@given(ids, ids, st.booleans())
def test_packed_ids_behave_as_their_list_does(listed, others, rising):
    listed = sorted(listed) if rising else listed
    packed, wanted = SampleIds.of(listed), others + listed[::2]
    assert list(packed) == [packed[place] for place in range(len(listed))] == listed
    assert packed.places(wanted).tolist() == [listed.index(each) if each in listed else -1 for each in wanted]
    assert list(packed[packed.among(wanted)]) == [each for each in listed if each in wanted]
    assert packed.fingerprint == fingerprint(listed)


@given(ids)
def test_a_round_is_plain_json_and_comes_back_in_either_layout(tmp_path_factory, listed):
    folder, round_ = tmp_path_factory.mktemp("training"), Round(0, 1, 1, listed, 0.25, 0.5)
    publish_round(folder, round_)
    content = read_json(round_path(folder, 0))
    assert content["sample_ids"] == listed
    for _ in range(2):
        found = read_round(folder, 0)
        assert found.of(list(found.samples)) == round_
        write_json(round_path(folder, 0), dict(sorted(content.items())))


def test_a_round_of_many_blocks_comes_back(tmp_path):
    many = SampleIds.of_bytes(np.random.default_rng(0).bytes(16 * 130_000))
    publish_round(tmp_path, Round(0, 0, 1, many, 0, 1))
    assert np.array_equal(read_round(tmp_path, 0).samples.keys, many.keys)


def test_a_round_that_is_cut_short_or_altered_is_refused(tmp_path):
    publish_round(tmp_path, Round(0, 0, 1, ["ab" * 16, "cd" * 16], 0, 1))
    whole = round_path(tmp_path, 0).read_text().rstrip()
    for text in [
        *(whole[:length] for length in range(len(whole))),
        whole.replace("cd", "zz"),
        whole.replace("cd", "", 1),
    ]:
        round_path(tmp_path, 0).write_text(text)
        with pytest.raises(Refusal, match="is damaged"):
            read_round(tmp_path, 0)
