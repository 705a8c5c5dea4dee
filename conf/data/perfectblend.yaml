# Chat, maths, code and instructions: mlabonne/open-perfectblend.
path: mlabonne/open-perfectblend
config: null
split: null
mix: []
shuffle: true  # the first rows of a blend may all come from one of its parts
