"""Runs on vLLM's official source: takes `vllm serve` commands as far as they go without a GPU.

Reads {name: arguments} as JSON from the first file named, and writes what vLLM made of each to the second.
The eight cards and vLLM's compiled kernels are stand-ins; the parser and the config classes are real.
"""

import json
import sys
import types
from pathlib import Path

import torch
import vllm.platforms


def pretend_sm120():
    for name in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"):
        sys.modules[name] = types.ModuleType(name)
    for name in ("fp4", "fp8", "block_fp8"):
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{name}", lambda capability: True)
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class Sm120(NonNvmlCudaPlatform):
        device_count = classmethod(lambda cls: 8)
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(12, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA RTX PRO 6000 Blackwell")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 95 * 2**30)

    vllm.platforms._current_platform = Sm120()
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # another process would not have the stand-ins


def configure(arguments):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(arguments)
    serve.validate(parsed)
    parsed.model = parsed.model_tag
    config = AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)
    speculation = config.speculative_config
    return {
        "version": vllm.__version__,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "quantization": config.model_config.quantization,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "moe_backend": config.kernel_config.moe_backend,
        "connector": config.kv_transfer_config and config.kv_transfer_config.kv_connector,
        "method": speculation and speculation.method,
        "layer_ids": speculation
        and speculation.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids,
    }


if __name__ == "__main__":
    pretend_sm120()
    commands = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: configure(words) for name, words in commands.items()}))
