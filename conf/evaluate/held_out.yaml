# The part of the data that is kept out of training.
path: null
config: null
split: null
