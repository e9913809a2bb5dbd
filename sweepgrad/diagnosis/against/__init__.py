"""The judge's part where the reference is another command: `gather.py` has the evidence, `checks.py` the checks."""
