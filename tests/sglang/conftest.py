import pytest

from eagle3pipe.settings.model import ModelSettings
from eagle3pipe.target.resolve import resolve_target
from eagle3pipe.target.weights import copy_tensors
from tests import tiny


@pytest.fixture(scope="session")
def deepseek(tmp_path_factory):
    """A target with latent attention. Its YaRN is Kimi's, from 16 positions on."""
    sizes = {"q_lora_rank": 24, "kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 16}
    yarn = {"factor": 256.0, "original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 1.0}
    folder = tiny.save_llama(
        tmp_path_factory.mktemp("deepseek"),
        model_type="deepseek_v3",
        first_k_dense_replace=8,
        v_head_dim=12,
        rope_parameters={"rope_type": "yarn", "rope_theta": 50000.0, "beta_fast": 1.0, **yarn},
        **sizes,
    )
    resolved = resolve_target(ModelSettings(path=str(folder)), tmp_path_factory.mktemp("run"))
    copy_tensors(resolved)
    return resolved
