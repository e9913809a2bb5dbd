"""The things that a rank notes once. Their values are part of the folder's format."""

from enum import StrEnum


class Seen(StrEnum):
    """The name of a Fact. Where it has a value other than True, the comment begins with that."""

    # A script's setup
    DEVICE = "device"  # its type
    GROUP = "group"  # the size of the process group, or 0
    OPTIMIZER = "optimizer"  # its class; the site is where it was built
    COMPILED = "compiled"  # it called torch.compile, and was run uncompiled
    DATA_PARALLEL = "data_parallel"
    WATCH = "watch"  # the name of a number to compare
    USES = "uses"  # something that a fix might otherwise advise, such as set_epoch
    STAND_IN = "stand_in"  # a sentence that says what stood in for the script's GPUs
    SPAWNS = "spawns"  # the number of ranks that the script asked to start itself
    READS = "reads"  # the user's code and config files that it read
    OPTION = "option"  # [its name, its flags, a whole number, whether it comes last], as a parser read it
    FLAGS = "flags"  # the fields of a Flag for each that a parser has
    GIVEN = "given"  # [lr, seed or weight_decay, the value that an optimizer or a generator was given]
    HELD_BACK = "held_back"  # a sentence that says what it was kept from writing or sending
    SMALL_COPY = "small_copy"  # the words for something that was shrunk
    COPY_FAILED = "copy_failed"  # It is a small copy, and raised an error.
    TOO_LARGE = "too_large"  # {kind, text, ranks}: why it was stopped
    LINE = "line"  # [a file and line, its text]

    # What a script did
    PRECISION = "precision"  # fp32, bf16, fp16 or fp64
    FLOAT8 = "float8"  # it casts tensors to that type, which the exact replay left in fp32
    HALF_BUFFER = "half_buffer"
    REPLICATED = "replicated"  # [its number, its sketch] for a tensor that was made a replicated DTensor
    BATCH_NORM = "batch_norm"  # the class of a layer that normalised over its batch
    FROZEN = "frozen"  # [a module's class, a hash of its parameters that are not trained]
    RANDOM_EVALUATION = "random_evaluation"  # "torch", or "outside" if they came from NumPy or Python
    STALE_CASTS = "stale_casts"  # the weights, if any, of which the second update used the first one's copies
    HOOK_CLIPS = "hook_clips"  # a hook on a parameter clips its gradient
    RESCALED = "rescaled"  # ["loss" or "gradient", factor]
    AUTOCAST = "autocast"  # its site is that of the outermost block that was entered first
    HALVED = "halved"  # its site is where a module's weights were cast to half precision
    STATE_CHANGED = "state_changed"  # its site is where a buffer or a copy of the model was changed in place
    WEIGHTS_CHANGED = "weights_changed"  # its site is where they were changed outside an optimizer's step
    RESUMED = "resumed"  # "optimizer" or "scheduler", which was given the state of an earlier run
    SCHEDULER = "scheduler"  # its site is where one was built
    SCHEDULER_STEP = "scheduler_step"
    SCHEDULER_STEPS = "scheduler_steps"  # how many came between the first two updates
    SCHEDULE_FOLLOWS_A_METRIC = "schedule_follows_a_metric"
    DRAWS = "draws"  # "in collate", "before the model", or "not held" if a draw had no constant to take its place
    DATA_DRAWS = "data_draws"  # [its number, a hash of its state] for each generator that the first batch drew from
    BATCH_STATISTICS = "batch_statistics"  # an input was computed from its whole batch, so the twin was not given it
    FIRST_EXAMPLES = "first_examples"  # a hash of each of the data set's first examples, read under one seed
    OWN_LENGTH = "own_length"  # it may know its epoch's length and place by other means than len and enumerate
    LEFT_OVER = "left_over"  # the backwards that no step followed
    NEVER_STEPPED = "never_stepped"  # [this rank's backwards, whether its weights changed all the same]
    ENDED = "ended"  # by itself, before it was stopped
    UNJUDGEABLE = "unjudgeable"  # why
    REPLAY_FAILED = "replay_failed"  # the error of a replay that crashed or stalled
    NOT_LISTED = "not_listed"  # it stepped a parameter that its Inventory lacks

    # A task
    UNREPEATABLE = "unrepeatable"
    NO_FP32_PROBE = "no_fp32_probe"
    UNUSABLE_GRADIENT = "unusable_gradient"  # {step, precision, zero}
    SPLIT_UNJUDGED = "split_unjudged"  # why
    NO_MEAN = "no_mean"  # {name, examples, whole, parts, over_examples}: a metric of a batch, and of its parts
    ACCUMULATED = "accumulated"  # {pieces, size, killed}: it is a reference whose whole batch did not fit
    LR_IGNORED = "lr_ignored"  # the highest rate, which the task's scheduler sets whatever the optimizer's is
    TERM_FOR_THE_LOG = "term_for_the_log"  # [its name, "constant" or "the sum"]
    NO_ROOM_TO_PROBE = "no_room_to_probe"  # {needed, free, step}, in bytes for each rank
    BLOCKS = "blocks"  # the modules that FSDP gathered one at a time, or None if that had to be given up
    WRITE_LOST = (
        "write_lost"  # [the update, the parameter that a forward changed or None for a .data that was assigned]
    )
    STEPS_FAILED = "steps_failed"  # the error that its optimizer raised on made-up gradients
    NO_GRADIENT = "no_gradient"  # the parameters that had none in any step
    LAST_WEIGHTS = "last_weights"  # a sketch of this rank's, under DDP on several
    GRAPHS = "graphs"  # how many torch.compile made of its loss

    # Both
    COLLECTIVES = "collectives"  # the loss talks to other ranks
    GATHERED_METRICS = "gathered_metrics"  # before the first update, where only the evaluation talks to other ranks
