# Its keys are declared in sweepgrad/spec/launchers.py.
_target_: hydra_plugins.sweepgrad_launcher.slurm.SlurmLauncher
