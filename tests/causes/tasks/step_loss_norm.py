"""Each wrong weighting of sweepgrad's own step is named where it acts, though the clip always fires."""

# keys: world_size=1,2 accum_steps=1,4 amp=bf16,fp16
# keys: loss_norm=mean_of_means,undivided,divided_twice max_norm=0.001
# expect: differs mean_of_means if loss_norm=mean_of_means world_size=2
# expect: differs mean_of_means if loss_norm=mean_of_means accum_steps=4
# expect: differs gradient_scale if accum_steps=4
# expect: equivalent

from class_weights import task  # noqa: F401
