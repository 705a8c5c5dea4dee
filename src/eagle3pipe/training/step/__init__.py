"""What lies between a packed batch and updated weights. `training.learner` is the way in."""
