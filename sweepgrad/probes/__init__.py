"""A task's independent answers: what its gradient should be. Nothing here knows the training step's code."""
