# @package _global_
question: Do two ranks, accumulation and bf16 change the training, and does a misplaced clip?
see_also: >-
  A correct loop in plain PyTorch is examples/loops/accumulate_and_clip.py, in sweepgrad's repository (pip does not
  install examples/).
max_norm: 0.1
steps: 40
eval_every: 10
world_size: [1, 2]
accum_steps: [1, 4]
amp: [fp32, bf16]
clip: [after_sync, each_micro]
