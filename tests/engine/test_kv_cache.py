import json

import pytest

from eagle3pipe.engine.vllm_args import fp8_kv_settings, kv_cache_dtype
from eagle3pipe.target.facts import Target
from tests import tiny

FP8 = {"kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False}}
MLA = {"kv_lora_rank": 512}


def target_with(folder, config, quantization=None):
    (folder / "config.json").write_text(json.dumps(config))
    if quantization:
        (folder / "hf_quant_config.json").write_text(json.dumps(quantization))
    return Target("some/model", "commit", "fingerprint", folder, {})


@pytest.mark.parametrize(
    ("config", "quantization", "dtype"),
    [
        ({**MLA, "quantization_config": FP8}, None, "bfloat16"),
        ({"text_config": {**MLA, "quantization_config": FP8}}, None, "bfloat16"),
        (MLA, {"quantization": {"kv_cache_quant_algo": "FP8"}}, "bfloat16"),
        (MLA, {"quantization": {"kv_cache_quant_algo": None}}, None),
        ({**MLA, "quantization_config": {"kv_cache_scheme": None}}, None, None),
        ({"quantization_config": FP8}, None, None),  # other attention has backends that run FP8
    ],
)
def test_only_mla_with_an_fp8_cache_is_overridden(tmp_path, config, quantization, dtype):
    assert kv_cache_dtype(target_with(tmp_path, config, quantization)) == dtype


@tiny.needs_shared
def test_kimis_real_files(tmp_path):
    int4, nvfp4, quantization = (
        json.loads((tiny.SHARED / "kimi" / f"{name}_config.json").read_text())
        for name in ("int4", "nvfp4", "nvfp4_hf_quant")
    )
    assert fp8_kv_settings(target_with(tmp_path, int4)) == []
    assert fp8_kv_settings(target_with(tmp_path, nvfp4, quantization)) == [
        "config.json: quantization_config.kv_cache_scheme",
        "hf_quant_config.json: quantization.kv_cache_quant_algo",
    ]
