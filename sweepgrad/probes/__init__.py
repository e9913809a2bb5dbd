"""Measurements that verdicts rest on. Nothing here knows the training step's code."""
