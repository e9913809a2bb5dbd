"""Run a shell script or a Slurm job in the sandbox, up to the point where it would start training.

The tracer leads each launcher and each Python to `stand_in.py` (`catching.py`). A launcher only tells what it was asked
to run. A Python runs for real until it is seen to train (`trial.py`). command/rehearsal.py listens to them.
"""
