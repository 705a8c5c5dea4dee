# School maths: the test split of openai/gsm8k.
path: openai/gsm8k
config: main
split: test
