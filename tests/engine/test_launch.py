import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from eagle3pipe.drafts.eagle3.kinds import shape_of
from eagle3pipe.engine.launch import answering_launch, extraction_launch, replica_command, serving_launch
from eagle3pipe.engine.serve_commands import serve_command
from eagle3pipe.settings import Settings
from eagle3pipe.system.errors import Refusal
from eagle3pipe.target.facts import Target
from flows.config import load_settings
from flows.console import plain
from tests.preflight.bench import write

HANDOVER = Path("/handover")
KIMI = {
    "vision_config": {},
    "quantization_config": {"kv_cache_scheme": {"type": "float", "num_bits": 8}},
    "text_config": {
        "hidden_size": 7168,
        "num_hidden_layers": 61,
        "num_attention_heads": 64,
        "vocab_size": 163840,
        "rms_norm_eps": 1e-5,
        "kv_lora_rank": 512,
        "max_position_embeddings": 262144,
    },
}


@pytest.fixture
def kimi(tmp_path):
    """As it is known before the download."""
    (tmp_path / "config.json").write_text(json.dumps(KIMI))
    return Target("nvidia/Kimi-K2.5-NVFP4", "c0ffee", "fingerprint", tmp_path, {})


def settings_with(*overrides):
    return load_settings(["+model=kimi_k25_nvfp4", "engine.python=/no/python", *overrides])


def launch_with(target, *overrides):
    return extraction_launch(settings_with(*overrides), target, HANDOVER)


def value(command, option):
    assert command.count(option) == 1
    return command[command.index(option) + 1]


def test_the_preset_is_complete_without_further_arguments(kimi):
    launch = launch_with(kimi)
    speculation = json.loads(value(launch.command, "--speculative-config"))
    assert speculation["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"] == [
        2,
        30,
        58,
        61,
    ]
    assert value(launch.command, "serve").endswith("snapshots/c0ffee")  # so vLLM downloads nothing
    assert value(launch.command, "--tensor-parallel-size") == "8"
    assert value(launch.command, "--kv-cache-dtype") == "bfloat16"
    assert 4096 < int(value(launch.command, "--max-model-len")) < 4200
    assert {"--trust-remote-code", "--language-model-only", "--no-enable-prefix-caching"} < set(
        launch.command
    )
    assert launch.env["NCCL_P2P_DISABLE"] == "1"
    assert json.loads((kimi.folder / "config.json").read_text()) == KIMI


def test_remote_code_needs_consent(kimi):
    assert "--trust-remote-code" not in launch_with(kimi, "model.trust_remote_code=false").command


def test_tuning_the_pipeline_does_not_cost_a_load(kimi, monkeypatch):
    first = launch_with(kimi)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    tuned = [
        "engine.concurrency=3",
        "engine.load_timeout=5h",
        "data.max_samples=9",
        "train.lr=1",
        "run.dir=x",
    ]
    assert launch_with(kimi, *tuned, "hardware=sm120x8") == first


def test_one_more_argument_leaves_the_presets_flags_in_place(kimi):
    plain = launch_with(kimi).command
    assert launch_with(kimi, "engine.args=[--enforce-eager]").command == [*plain, "--enforce-eager"]


def test_the_users_arguments_win_in_any_spelling(kimi):
    arguments = "['--kv_cache_dtype=fp8',--moe-backend,cutlass,--no-disable-custom-all-reduce,--seed,'-1']"
    command = launch_with(kimi, f"engine.args={arguments}", "engine.flags.max_num_seqs=null").command
    assert [value(command, name) for name in ("--kv-cache-dtype", "--moe-backend", "--seed")] == [
        "fp8",
        "cutlass",
        "-1",
    ]
    assert not {"--disable-custom-all-reduce", "--max-num-seqs"} & set(command)


@pytest.mark.parametrize(
    "override",
    [
        "engine.flags.kv_transfer_config={kv_connector:Mine}",
        """engine.args=[--kv-transfer-config,'{"kv_connector": "Mine"}']""",
        "engine.args=[--kv-transfer-config.kv_connector,Mine]",
    ],
)
def test_another_connector_keeps_our_folder(kimi, override):
    connector = json.loads(value(launch_with(kimi, override).command, "--kv-transfer-config"))
    assert connector["kv_connector"] == "Mine"
    assert connector["kv_connector_extra_config"]["shared_storage_path"] == str(HANDOVER)
    assert "--kv-transfer-config" not in serving_launch(settings_with(override), kimi, None).command


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("engine.args=[--host,0.0.0.0]", "loopback"),
        ("engine.args=[--hos,0.0.0.0]", "loopback"),
        ("engine.flags.port=8000", "loopback"),
        ("engine.args=['--api_key=hunter2']", "generated key"),
        ("engine.args=['--api-key hunter2']", "one item"),
        ("engine.env.VLLM_API_KEY=hunter2", "generated"),
        ("engine.args=[--enable-prefix-caching]", "cached prefix"),
        ("engine.flags.no_enable_prefix_caching=false", "cached prefix"),
        ("engine.args=[--speculative-config.method,ngram]", "model.layer_ids"),
        ("engine.args=[-tp,4]", "engine.tensor_parallel_size"),
        ("engine.args=[--max-model-len,4096]", "data.max_length"),
        ("engine.args=[--max-model-len,2k]", "data.max_length"),
        ("engine.args=[float32]", "not an option"),
        ("engine.args=[--kv-transfer-config,nonsense]", "JSON object"),
        (
            "engine.args=[--kv-transfer-config.kv_connector_extra_config.shared_storage_path,/x]",
            "handover_dir",
        ),
        ("engine.env.PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "hardware.env"),
    ],
)
def test_what_would_break_extraction_or_expose_the_engine_is_refused(kimi, override, said):
    with pytest.raises(Refusal, match=re.escape(said)) as refusal:
        launch_with(kimi, override)
    assert "hunter2" not in str(refusal.value)


def test_the_environment_reaches_the_engine_less_what_vllm_refuses(kimi):
    allocator = "hardware.env.PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    env = launch_with(kimi, allocator, "engine.env.NCCL_P2P_DISABLE=0", "engine.devices=[4,5]").env
    assert (env["NCCL_P2P_DISABLE"], env["CUDA_VISIBLE_DEVICES"]) == ("0", "4,5")
    assert "True" not in env["PYTORCH_CUDA_ALLOC_CONF"]


def test_samples_may_fill_the_models_whole_context(kimi):
    allowed = [
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in launch_with(kimi, f"data.max_length={length}").env
        for length in (4096, 262144, 262145)
    ]
    assert allowed == [False, True, False]


def test_the_serve_command_survives_a_shell_and_holds_no_secret(kimi):
    draft = Path("/my runs/it's a draft")
    settings = settings_with("engine.args=[--hf-token,hunter2]", "engine.env.HF_TOKEN=hunter2")
    command = serve_command(settings, kimi, shape_of(settings.draft, kimi).speculation(draft, kimi))
    script = 'vllm() { printf "%s\\n" "$NCCL_P2P_DISABLE" "$@"; }\n' + command
    words = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    assert words[:3] == ["1", "serve", kimi.path]
    assert value(words, "--revision") == "c0ffee"
    assert json.loads(value(words, "--speculative-config")) == {
        "method": "eagle3",
        "model": str(draft),
        "num_speculative_tokens": 3,
        "attention_backend": "TRITON_ATTN",
    }
    assert value(words, "--speculative-config").endswith(
        '3, "attention_backend": "TRITON_ATTN"}'
    )  # as stored ids have it
    assert "hunter2" not in command


def test_the_serve_command_from_stored_settings_keeps_all_usual_options(kimi, monkeypatch):
    monkeypatch.setenv("CACHE_KEY", "production")
    usual = [
        *("--max-num-batched-tokens", "131072", "--kv-cache-memory-bytes", "20G", "--swap-space", "16"),
        *("--reasoning-parser", "kimi_k2", "--tool-call-parser", "kimi_k2", "--mm-encoder-tp-mode", "data"),
        *("--dtype", "bfloat16", "-q", "fp8", "--chat-template", "/production/chat.jinja", "--enforce-eager"),
        *("--compilation-config.cudagraph_mode", "PIECEWISE", "--limit-mm-per-prompt.image=0"),
    ]
    given = f"engine.args={usual}", "engine.flags.hf_overrides={a:b}", "engine.env.CACHE_KEY=production"
    settings = settings_with(*given, "engine.flags.model_loader_extra_config={s3_secret:hunter2}")
    draft = shape_of(settings.draft, kimi).speculation(Path("/production/draft"), kimi)
    command = serve_command(settings, kimi, draft)
    assert serve_command(Settings(**settings.public()), kimi, draft) == command == plain(command)
    assert [line for line in command.splitlines() if "***" in line] == [
        "  --model-loader-extra-config '***' \\"
    ]
    assert "--moe-backend marlin" in command and '"/production/draft"' in command


def test_a_replicas_command_lacks_only_the_values_that_may_be_secrets(kimi):
    connector = "engine.flags.kv_transfer_config={kv_connector_extra_config:{login:hunter2}}"
    settings = settings_with(connector, "engine.env.APIKEY=hunter3", "engine.handover_dir=/handover")
    line = replica_command(settings, kimi)
    assert "hunter" not in line and "APIKEY=*** " in line and line.count("***") == 2


def test_extraction_decodes_one_token_a_step_where_vllm_can(kimi, tmp_path):
    def schedule(*overrides):
        config = json.loads(value(launch_with(kimi, *overrides).command, "--speculative-config"))
        assert config["method"] == "extract_hidden_states"
        return config.get("num_speculative_tokens_per_batch_size")

    [[least, most, draft_tokens]] = schedule()
    assert (least, draft_tokens) == (1, 0) and most >= 1024
    write(tmp_path / "vllm", {"__init__.py": "", "v1/spec_decode/extract_hidden_states.py": "pass"})
    assert schedule(f"engine.python={sys.executable}", f"engine.env.PYTHONPATH={tmp_path}") is None


def test_the_cache_keeps_headroom_unless_the_user_has_chosen_another(kimi):
    assert value(launch_with(kimi).command, "--watermark") == "0.05"
    assert value(launch_with(kimi, "engine.flags.watermark=0.1").command, "--watermark") == "0.1"


def test_the_plain_server_captures_nothing_and_shares_prefixes(kimi):
    launch = answering_launch(settings_with("engine.flags.kv_transfer_config={kv_connector:Mine}"), kimi)
    assert not {"--speculative-config", "--kv-transfer-config", "--no-enable-prefix-caching"} & {
        *launch.command
    }
    assert value(launch.command, "--generation-config") == "vllm" and launch.handover is None
