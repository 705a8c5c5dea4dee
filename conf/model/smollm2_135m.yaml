# @package _global_
# The quick start: SmolLM2-135M-Instruct on the bundled prompts, in minutes on a CPU.
model:
  name: smollm2_135m
  path: HuggingFaceTB/SmolLM2-135M-Instruct

# Short answers and a small draft, so that two cores are enough.
data:
  max_length: 512
  max_new_tokens: 64

draft:
  vocab_size: 2048
  mlp_size: 512

train:
  epochs: 3
  batch_tokens: 1024
