# Every key, with its default. docs/keys.md explains them.
defaults:
  - _self_
  - experiment: null
  - override hydra/launcher: local
  - override hydra/sweeper: grid

# What to train
task: text
task_args: {}
script: null
watch: null

# The axes
world_size: 1
accum_steps: 1
amp: fp32
clip: after_sync
max_norm: 1.0
sync: last
loss_norm: count
metrics: gathered

# The run
effective_batch: 64
micro_batch: null
steps: 100
epochs: null
eval_every: 25
seed: 0
lr: null
optimizer: auto
schedule: constant
warmup_steps: 0
device: auto
probe: true
save_weights: false

# The sweep as a whole
strict: false
dry_run: false
detach: false
hang_timeout_s: 600
checkpoint_every_s: 600
wandb:
  mode: auto
  project: null  # WANDB_PROJECT, or else sweepgrad
  entity: null

hydra:
  sweep:
    dir: sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
