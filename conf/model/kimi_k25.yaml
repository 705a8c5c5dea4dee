# @package _global_
# Kimi-K2.5 with its own INT4 weights, on eight 96 GB SM120 cards. See docs/kimi.md.
defaults:
  - /step_costs/kimi_on_sm120x8
  - _self_

model:
  name: kimi_k25
  path: moonshotai/Kimi-K2.5
  public_draft: lightseekorg/kimi-k2.5-eagle3-mla  # the one in vLLM's and SGLang's recipes
  layer_ids: [2, 30, 58]  # the last layer, 61, is always added
  trust_remote_code: true  # the tokenizer is Python code that comes with the model
  # As Kimi is meant to be served when it thinks. With model.thinking=false, that is 0.6.
  temperature: 1.0
  top_p: 0.95

preflight:
  rehearse: true  # minutes, against a download, a load and hours of extraction

hardware:
  env:
    # With IOMMU or ACS on, the first all-reduce between PCIe cards can hang. So preflight tries it, and decides.
    NCCL_P2P_DISABLE: auto

data:
  path: mlabonne/open-perfectblend  # chat, maths, code and instructions; only its prompts are used
  general_path: mlabonne/open-perfectblend  # what a fine-tune mixes into your own
  max_samples: 20000  # a token's states take 57 kB, so about 2.4 TB
  shuffle: true  # the first rows of a blend may all come from one of its parts
  max_length: 4096
  max_new_tokens: 2048  # answers begin with reasoning
  temperature: 0.6  # greedy reasoning can loop, and loops teach the draft nothing
  top_p: 0.95

engine:
  backend: vllm
  tensor_parallel_size: 8
  flags:
    gpu_memory_utilization: 0.93  # the weights take three quarters of a card; states need room on their way out
    max_num_seqs: 256  # about what fills the cache; CUDA graphs for larger batches would take memory from it
    disable_custom_all_reduce: true  # preflight tries only NCCL's; vLLM drops its own beyond two PCIe cards anyway
  idle_timeout: 24h  # a run that fails in the evening still finds the model loaded in the morning
  load_timeout: 2h  # about 18 minutes from a local disk; network storage takes longer
  handover_size: 16GB  # about 130 requests, if all their answers run to the limit

shards:
  max_tokens: 65536  # 3.8 GB

# Kimi's own attention is MLA, whose sizes say nothing about a good Llama layer.
draft:
  heads: 64
  kv_heads: 8
  head_dim: 128
  mlp_size: 12288

train:
  nproc: 8
  batch_tokens: 262144  # so that the optimizer and the exchange over PCIe take under 15% of a step
  checkpoint_every: 100

evaluate:
  baseline: ${model.public_draft}
