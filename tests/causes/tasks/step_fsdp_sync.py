"""Under FSDP, a gradient that is never reduced never reaches the optimizer, even on one rank."""

# keys: parallel=fsdp world_size=1,2 amp=fp32 sync=never steps=1
# expect: differs ranks_not_synced
# says: set_requires_gradient_sync(True)

from class_weights import task  # noqa: F401
