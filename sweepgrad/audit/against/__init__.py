"""Hold a script against another command, which takes the twin's place. `plan.py` chooses the replays."""
