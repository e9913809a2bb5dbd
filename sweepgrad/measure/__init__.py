"""Follows the gradient from each backward to the optimizer, for tasks and scripts alike."""
