# @package _global_
question: How do DDP, fp16 and accumulation go together?
see_also: >-
  A correct loop in plain PyTorch is examples/loops/accumulate_and_clip.py, in sweepgrad's repository (pip does not
  install examples/).
task: digits
world_size: 2
accum_steps: 4
amp: [fp32, fp16]
clip: [after_sync, before_unscale]
sync: [last, every, never]
loss_norm: [count, undivided]
exclude:  # one fault at a time
  - {clip: before_unscale, sync: [every, never]}
  - {loss_norm: undivided, sync: [every, never]}
  - {loss_norm: undivided, clip: before_unscale}
