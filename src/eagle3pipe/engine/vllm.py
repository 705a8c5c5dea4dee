# ruff: noqa: I001
from eagle3pipe.engine.launch import answering_launch  # noqa: F401  MOVED
from eagle3pipe.engine.launch import extraction_launch  # noqa: F401  MOVED
from eagle3pipe.engine.launch import serving_launch  # noqa: F401  MOVED
from eagle3pipe.engine.serve_commands import serve_command  # noqa: F401  MOVED
from eagle3pipe.engine.serve_commands import served_length  # noqa: F401  MOVED
from eagle3pipe.engine.vllm_args import Speculation  # noqa: F401  MOVED
