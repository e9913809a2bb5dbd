defaults:
  - keys  # every key with its default, as declared in sweepgrad/spec/cell.py and request.py
  - _self_
  - experiment: null
  - override hydra/launcher: local
  - override hydra/sweeper: grid

hydra:
  sweep:
    dir: sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
