# @package _global_
defaults:
  - kimi_k25
