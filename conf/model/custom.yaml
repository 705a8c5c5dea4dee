# @package _global_
# Any causal model of the Llama kind: give model.path=FOLDER or a hub id.
model:
  name: custom
