"""Stand in for the GPUs that a script was written for."""
