# @package _global_
# Four GPUs are worse than one at the same per-device batch.
task: digits
effective_batch: 32
micro_batch: 32
epochs: 2  # every cell sees the same examples, in fewer updates as its batch grows
eval_every: 6
hydra:
  sweeper:
    params:
      world_size: 1,2,4
