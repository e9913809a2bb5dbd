"""Each misplaced clip of sweepgrad's own step is named where it acts, though the threshold never fires."""

# keys: world_size=1,2 accum_steps=1,4 amp=bf16,fp16
# keys: clip=each_micro,each_micro_growing,before_sync,each_bucket,before_unscale max_norm=1000
# expect: differs clip_each_micro if clip=each_micro,each_micro_growing accum_steps=4
# expect: differs clip_before_sync if clip=before_sync,each_bucket world_size=2
# expect: differs clip_before_unscale if clip=before_unscale amp=fp16
# expect: equivalent

from class_weights import task  # noqa: F401
