# @package _global_
# Where does the clip belong?
task: digits
world_size: 2
accum_steps: 4
max_norm: 0.5
steps: 30
hydra:
  sweeper:
    params:
      amp: fp32,fp16
      clip: after_sync,each_micro,each_micro_growing,before_sync,each_bucket,before_unscale
