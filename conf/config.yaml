defaults:
  - keys  # every key with its default, as declared in sweepgrad/spec/cell.py and request.py
  - _self_
  - launch
  - experiment: null

hydra:
  sweep:
    dir: sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
