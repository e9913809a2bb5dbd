# @package _global_
# How do DDP, fp16 and accumulation go together?
task: digits
world_size: 2
accum_steps: 4
amp: fp16
hydra:
  sweeper:
    params:
      clip: after_sync,before_unscale
      sync: last,every,never
      loss_norm: count,undivided
