"""The operations of the training step: readable in `plain`, and fast in `kernels`."""
