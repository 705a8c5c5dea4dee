# @package _global_
train:
  batch_tokens: 262144  # a longest sample for each of the eight ranks, also where the run folder began with less
