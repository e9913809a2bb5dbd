"""Each misplaced clip is named under FSDP where it acts, as under DDP."""

# keys: parallel=fsdp world_size=1,2 amp=fp16 sync=last,every steps=1 max_norm=1000
# keys: clip=each_micro,each_micro_growing,before_sync,each_shard,before_unscale
# expect: differs clip_each_micro if clip=each_micro,each_micro_growing
# expect: differs clip_before_unscale if clip=before_unscale
# expect: differs clip_of_a_shard if clip=each_shard world_size=2
# expect: differs clip_before_sync if clip=before_sync world_size=2
# expect: differs clip_before_sync if clip=before_sync sync=every
# expect: equivalent

from class_weights import task  # noqa: F401
