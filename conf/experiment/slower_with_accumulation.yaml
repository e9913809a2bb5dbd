# @package _global_
# The loss falls more slowly with accumulation, and clipping seems to do nothing.
task: digits
optimizer: sgd  # Adam all but hides a constant factor
lr: 0.5
max_norm: 0.3
hydra:
  sweeper:
    params:
      accum_steps: 1,4,16
      loss_norm: count,divided_twice
