"""Hydra plugins: a sweeper that expands the grid, and launchers that place it through submitit."""
