"""The one training core. `step.py` holds the update, with each variant at its place."""
