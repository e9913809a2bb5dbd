"""Jobs that are too large for this machine: notice that in time (`guard.py`), and build a small model in their place.

command/shrinking.py decides what is shrunk. docs/audit.md is the manual.
"""
