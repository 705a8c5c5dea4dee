# 400 model-written prompts that come with the package.
path: null
config: null
split: null
mix: []
