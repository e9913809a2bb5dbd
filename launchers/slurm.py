"""hydra/launcher=slurm. sweepgrad/driver/slurm.py does the work."""

from .launcher import SweepLauncher


class SlurmLauncher(SweepLauncher):
    name = "slurm"
