"""From ledgers to a verdict: evidence/, then checks/ and causes/, then resolve.py. `judge.py` is the way in."""
