"""Short runs of a script that are made to be compared. `plan.py` chooses them, and `replayer.py` steers one."""
