# In a file of their own, before the experiment: in config.yaml, these would override an experiment's choice.
defaults:
  - override /hydra/launcher: local
  - override /hydra/sweeper: grid
