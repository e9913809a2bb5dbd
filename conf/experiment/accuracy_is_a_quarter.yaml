# @package _global_
# Accuracy on four GPUs is a quarter of what one GPU prints.
task: digits
hydra:
  sweeper:
    params:
      world_size: 1,4
      metrics: gathered,rank_local
