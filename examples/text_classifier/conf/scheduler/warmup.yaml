_target_: torch.optim.lr_scheduler.LinearLR
start_factor: 0.05
total_iters: 20
