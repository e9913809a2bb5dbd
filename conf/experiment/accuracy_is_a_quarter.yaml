# @package _global_
question: Why is accuracy on four GPUs a quarter of what one GPU prints?
see_also: >-
  A correct loop in plain PyTorch is examples/loops/same_on_any_gpus.py, in sweepgrad's repository (pip does not
  install examples/).
task: digits
world_size: [1, 4]
metrics: [gathered, rank_local]
