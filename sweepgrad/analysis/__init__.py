"""What cells show together: results, seed groups, the best setting, baselines, and what changed between two sweeps."""
