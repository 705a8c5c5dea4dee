# Chats in eight categories: HuggingFaceH4/mt_bench_prompts.
path: HuggingFaceH4/mt_bench_prompts
config: null
split: train
