"""Runs a user's script, unmodified, and writes down what it does. `launch.py` is where a rank begins."""
