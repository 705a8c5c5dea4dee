# @package _global_
data:
  max_length: 512  # as in the quick start, whose shards then serve again
