# @package _global_
# NVIDIA's NVFP4 weights of Kimi-K2.5. They ask for an FP8 KV cache; the pipeline gives them bfloat16.
defaults:
  - kimi_k25
  - _self_

model:
  name: kimi_k25_nvfp4
  path: nvidia/Kimi-K2.5-NVFP4

engine:
  flags:
    moe_backend: marlin  # the CUTLASS FP4 kernels are reported to give NaNs on SM120
