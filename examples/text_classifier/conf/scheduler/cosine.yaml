_target_: torch.optim.lr_scheduler.CosineAnnealingLR
T_max: ${steps}  # Set steps with this one, and not epochs.
