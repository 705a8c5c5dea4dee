# School maths: the training split of openai/gsm8k.
path: openai/gsm8k
config: main
split: train
mix: []
