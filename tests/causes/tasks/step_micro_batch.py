"""A fixed micro-batch makes the update grow with the layout."""

# keys: world_size=1,2 accum_steps=1,4 amp=bf16,fp16
# keys: micro_batch=24 max_norm=0.001
# expect: differs effective_batch if world_size=2
# expect: differs effective_batch if accum_steps=4
# expect: equivalent

from class_weights import task  # noqa: F401
