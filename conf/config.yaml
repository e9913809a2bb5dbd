# Every key's default is declared in sweepgrad/spec/. The config of --config-name goes in before the experiment.
defaults:
  - _self_
  - _launch
  - experiment: null

hydra:
  job:
    name: sweepgrad
  sweep:
    dir: sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
