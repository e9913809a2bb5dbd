"""sweepgrad's own step, with no all-reduce."""

# keys: world_size=1,2 accum_steps=1,4 amp=bf16,fp16
# keys: sync=never max_norm=0.001
# expect: differs ranks_not_synced if world_size=2
# expect: equivalent

from class_weights import task  # noqa: F401
