"""hydra/launcher=local. sweepgrad/driver/local.py does the work."""

from .launcher import SweepLauncher


class LocalLauncher(SweepLauncher):
    name = "local"
