# @package _global_
# Train the model's public draft, or train.init_from, further on your own prompts.
defaults:
  - _self_
  - optional finetune: ${chosen:model}  # what differs for one model, if anything does

model:
  layer_ids: null  # the draft decides

data:
  max_length: 32768  # or the model's context, if that is shorter
  general_share: 0.2  # against forgetting

train:
  finetune: true  # this lowers the default learning rate too, to 2e-5 for Kimi
  optimizer: muon  # it measured better than AdamW, also on weights that AdamW had trained
  ttt_steps: 4  # as the public drafts were trained

evaluate:
  baseline: null  # the draft that training starts from
