_target_: hydra_plugins.sweepgrad_launcher.sweeper.GridSweeper
params: null
