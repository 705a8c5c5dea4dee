from eagle3pipe.training.step import TrainStep as Learner  # noqa: F401  MOVED
