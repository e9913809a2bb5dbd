# @package _global_
question: Why are four GPUs worse than one at the same per-device batch, and what helps?
see_also: >-
  A correct loop in plain PyTorch is examples/loops/same_on_any_gpus.py, in sweepgrad's repository (pip does not
  install examples/).
task: digits
effective_batch: 32
eval_every: 6
world_size: [1, 2, 4]
# The second value of each is a remedy: keep the whole batch at 32, raise the rate fourfold, or make as many updates.
micro_batch: [32, 8]
lr: [0.003, 0.012]
epochs: [2, 8]
exclude:  # one remedy at a time, and only on four ranks
  - {micro_batch: 8, world_size: [1, 2]}
  - {lr: 0.012, world_size: [1, 2]}
  - {epochs: 8, world_size: [1, 2]}
  - {micro_batch: 8, lr: 0.012}
  - {micro_batch: 8, epochs: 8}
  - {lr: 0.012, epochs: 8}
