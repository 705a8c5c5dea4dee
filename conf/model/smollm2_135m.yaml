# @package _global_
# The quick start: SmolLM2-135M-Instruct on the bundled prompts, in minutes on a CPU.
model:
  name: smollm2_135m
  path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  max_length: 512
  max_new_tokens: 96

draft:
  vocab_size: 4096

train:
  epochs: 6
  batch_tokens: 1024
