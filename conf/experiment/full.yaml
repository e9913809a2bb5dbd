# @package _global_
question: Which mixes of ranks, accumulation, precision, clipping and syncing train as one process does?
see_also: >-
  A correct loop in plain PyTorch is examples/loops/accumulate_and_clip.py, in sweepgrad's repository (pip does not
  install examples/).
steps: 30
eval_every: 10
world_size: [1, 2, 4]
accum_steps: [1, 4]
amp: [fp32, bf16, fp16]
clip: [after_sync, each_micro, before_sync, before_unscale]
sync: [last, every]
