# @package _global_
# All five axes.
steps: 30
eval_every: 10
hydra:
  sweeper:
    params:
      world_size: 1,2,4
      accum_steps: 1,4
      amp: fp32,bf16,fp16
      clip: after_sync,each_micro,before_sync,before_unscale
      sync: last,every
