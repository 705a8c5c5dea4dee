# Short instructions: yahma/alpaca-cleaned.
path: yahma/alpaca-cleaned
config: null
split: null
mix: []
