import json
from dataclasses import replace
from itertools import combinations

import pytest

from eagle3pipe.drafts.eagle3.layer_ids import (
    KEY,
    disagreement,
    read_layer_ids,
    sglang_layer_ids,
    vllm_layer_ids,
    with_layer_ids,
)
from eagle3pipe.system.errors import Refusal


@pytest.fixture
def targets(target, tmp_path):
    made = {}
    for name, more in {"kimi": {"kv_lora_rank": 512}, "llama": {}}.items():
        (tmp_path / name).mkdir()
        config = {"num_hidden_layers": 61, "hidden_size": 8} | more
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        made[name] = replace(target, folder=tmp_path / name)
    return made


def nested(ids, key=KEY):
    return {"eagle_config": {key: ids}}


@pytest.mark.parametrize(
    ("family", "config", "used", "said"),
    [
        ("kimi", {}, [2, 30, 58], None),
        ("kimi", nested([1, 29, 57]), [2, 30, 58], None),
        ("kimi", nested([2, 30, 58]), [2, 30, 58], None),
        (
            "kimi",
            nested([1, 20, 40]),
            [2, 21, 41],
            "[2, 30, 58] and SGLang [2, 21, 41]; [2, 21, 41] are used",
        ),
        ("kimi", nested([3, 20, 40]), [3, 20, 40], "names none for vLLM"),
        ("kimi", nested([3, 20, 40], "layer_ids"), [3, 20, 40], "names them for vLLM"),
        ("kimi", {"target_layer_ids": [3, 20, 40]}, [4, 21, 41], "names them for vLLM"),
        ("kimi", {KEY: [1, 29, 57]} | nested([1, 29, 57]), [1, 29, 57], "and SGLang [2, 30, 58]"),
        ("llama", {KEY: [3, 20, 40]} | nested("2,19,39"), [3, 20, 40], None),
        ("llama", nested([3, 20, 40]), [4, 21, 41], "names none for vLLM"),
        ("llama", nested([2, 30, 58]), [2, 30, 58], "SGLang [3, 31, 59]; [2, 30, 58] are used"),
        ("llama", {KEY: [3, 20, 40], "speculators_model_type": "eagle3"}, [3, 20, 40], None),
    ],
)
def test_which_layers_are_used_and_what_is_said_of_it(targets, family, config, used, said):
    assert read_layer_ids(config, targets[family]) == used
    doubt = disagreement(config, targets[family])
    assert doubt is None if said is None else said in doubt


@pytest.mark.parametrize(
    "config", [nested("1,29,57"), nested([1, 29]), nested([1.5, 3, 4]), {KEY: 3}, {"eagle_config": [1]}]
)
def test_other_values_are_refused(targets, config):
    with pytest.raises(Refusal, match=r"its layers|eagle_config"):
        read_layer_ids(config, targets["kimi"])


@pytest.mark.parametrize("family", ["kimi", "llama"])
def test_both_servers_take_the_layers_that_are_written(targets, family):
    target = targets[family]
    for ids in map(list, combinations([0, 1, 2, 3, 30, 60], 3)):
        config = with_layer_ids(nested([9, 10, 11]), ids, target)
        assert vllm_layer_ids(config, target) == read_layer_ids(config, target) == ids
        assert (sglang_layer_ids(config, target) == ids) != (family == "kimi" and ids[0] == 1)
