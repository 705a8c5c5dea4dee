# ruff: noqa: I001
from eagle3pipe.engine.vllm_args import fp8_kv_settings  # noqa: F401  MOVED
from eagle3pipe.engine.vllm_args import kv_cache_dtype  # noqa: F401  MOVED
