# @package _global_
question: Where does the clip belong?
see_also: >-
  A correct loop in plain PyTorch is examples/loops/accumulate_and_clip.py, in sweepgrad's repository (pip does not
  install examples/).
task: digits
world_size: 2
accum_steps: 4
max_norm: 0.5
steps: 30
amp: [fp32, fp16]
clip: [after_sync, each_micro, each_micro_growing, before_sync, each_bucket, before_unscale]
