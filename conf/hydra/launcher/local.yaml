_target_: hydra_plugins.sweepgrad_launcher.local.LocalLauncher
cpus_per_task: 1  # threads for each rank
