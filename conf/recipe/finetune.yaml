# @package _global_
# Train the model's public draft, or train.init_from, further on your own prompts.
model:
  layer_ids: null  # the draft decides

data:
  general_share: 0.2  # against forgetting

train:
  finetune: true
  optimizer: adamw  # as the public drafts were trained
  lr_scale: 0.3  # 2.1e-5 at Kimi's width
  ttt_steps: 4

evaluate:
  baseline: null  # the draft that training starts from
