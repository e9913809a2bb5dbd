# @package _global_
# A first look: two ranks, accumulation, bf16, and one misplaced clip.
max_norm: 0.1
steps: 40
eval_every: 10
hydra:
  sweeper:
    params:
      world_size: 1,2
      accum_steps: 1,4
      amp: fp32,bf16
      clip: after_sync,each_micro
