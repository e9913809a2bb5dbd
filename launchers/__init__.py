"""Hydra plugins: a sweeper that expands the grid, and launchers that hand it to sweepgrad's driver."""
