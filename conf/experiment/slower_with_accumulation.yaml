# @package _global_
question: Why does the loss fall more slowly with accumulation, while clipping seems to do nothing?
see_also: >-
  A correct loop in plain PyTorch is examples/loops/accumulate_and_clip.py, in sweepgrad's repository (pip does not
  install examples/). A zero_grad between micro-batches also slows training. No key sweeps that, but `sweepgrad
  audit` finds it: see examples/scripts/zero_grad_inside_accumulate.py.
task: digits
optimizer: sgd  # Adam all but hides a constant factor
lr: 0.5
max_norm: 0.3
accum_steps: [1, 4, 16]
clip: [after_sync, none]
loss_norm: [count, divided_twice]
exclude:
  - {clip: none, accum_steps: 4}
