# Python functions to complete: openai/openai_humaneval.
path: openai/openai_humaneval
config: null
split: test
