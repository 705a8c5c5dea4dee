# Chats of several turns: HuggingFaceH4/ultrachat_200k.
path: HuggingFaceH4/ultrachat_200k
config: null
split: train_sft
mix: []
