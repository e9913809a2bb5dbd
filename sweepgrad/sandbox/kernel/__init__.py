"""What Linux offers for this: ptrace, seccomp and Landlock. Nothing here knows of sweeps."""
