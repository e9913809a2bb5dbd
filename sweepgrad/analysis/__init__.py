"""What the cells of a sweep show together: results, seed groups, the best setting and baselines."""
