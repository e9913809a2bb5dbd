defaults:
  - local_keys  # as declared in sweepgrad/spec/launchers.py
  - _self_

_target_: hydra_plugins.sweepgrad_launcher.local.LocalLauncher
