"""sweepgrad's own evaluation, with each wrong way of gathering."""

# keys: world_size=1,2 accum_steps=1,4 amp=bf16,fp16
# keys: metrics=rank_local,padded max_norm=0.001
# expect: differs metric_mismatch if world_size=2
# expect: equivalent

from class_weights import task  # noqa: F401
