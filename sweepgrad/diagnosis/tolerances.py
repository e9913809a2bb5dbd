"""The limits that decide a verdict, with their reasons. tests/causes/test_tolerances.py names cases that pin them."""

import math

# Sums of the same numbers in another order. Faults in clearing, syncing or clipping are near 1.
SAME_SUM = 2e-5
# In a coarser type, such a sum may be off by this many of its epsilons.
EPSILONS_OF_A_SUM = 4
# Weights that were copied are equal, and one update at any usual learning rate moves them further than this.
SAME_WEIGHTS = 1e-5
# Ranks that put their own gradients together inside the step end with the same bits.
SAME_BITS = 1e-9
# The smallest factor on a loss that is called a fault: what it is measured through holds to about 1e-5.
LEAST_FACTOR = 1e-3
# Two factors that were measured in different ways are the same if they are this close.
SAME_FACTOR = 0.02
# A clip with a threshold this high only measures the norm.
NEVER_FIRES = 1e6

# A script's gradient and the move of its weights against its twin's, in each parameter. Another batch shape rounds
# differently, by about 1e-6.
ROUNDING = 1e-4
# A move is also off by the rounding of the weight that it is added to: a few times fp32's epsilon.
ROUNDING_OF_A_WEIGHT = 4e-7
# A parameter whose true gradient is zero, such as a bias before a norm, holds this much of the whole as noise. One
# whose gradient is under ALL_NOISE times that cannot be judged, and any other is allowed NOISE_OF_THE_REST of it.
ROUNDING_OF_THE_WHOLE = 1e-6
ALL_NOISE, NOISE_OF_THE_REST = 3, 0.01
# A parameter with less than this share of the whole may be nothing but rounding.
NEGLIGIBLE = 1e-4
# An explanation is exact if it leaves this share of the gap.
EXACT = 0.02

# A gap with no exact explanation is measured again, with both runs' weights nudged by this much. That is far more than
# rounding, so that other ReLUs flip, and too little to change what a fault does.
SECOND_LOOK = 1e-4
# It is real if it is REPEATS times its change between the looks. A tensor with few elements must repeat more closely,
# so that noise would pass with no more than this chance.
REPEATS, BY_CHANCE = 4, 1e-6
# A gap that is gone in the second look was luck, if no more than this share of the updates had one.
SELDOM = 0.25
# A limit above this cannot vouch for anything.
BLIND = 0.25
# A module's values in two forwards of the same examples.
SAME_VALUES = 1e-3

# One flipped ReLU or maximum moves a gradient by less than KINK nearly always, and never by FLIP.
KINK, FLIP = 2e-2, 0.2
# A task's split check in fp32, and its first gradient against the reference's, each rest on a single batch.
KINK_IN_A_TASK = 1e-2
# A compiled step is held against the uncompiled one at weights that are nudged by this much, to flip the same ReLUs.
NUDGE = 2e-6

# Low precision against fp32, in units of how far fp32's gradient moves when the weights are nudged by that precision's
# epsilon. Correct models score up to about 3, and faulty ones from 17.
PRECISION = 8
# That floor is never taken to be below this many epsilons: the gradient's own rounding.
LEAST_FLOOR = 0.5
# A single parameter counts only if this much of its gradient is lost.
LOST_PARAMETER = 0.5
# Rounding turns a gradient but does not shrink it to this share. A deep ReLU network's floor alone would pass a zero.
VANISHED = 0.1
# The share of the weights that no update moved, from which they count as rounded away. With a fitting rate it is 0.
STUCK = 0.25

# A task's optimizer on FSDP's shards against whole weights. Muon's bf16 products differ by a few percent.
STEP_OF_SHARDS = 0.1
# A learning rate or another of an optimizer's numbers: relative, and absolute for one that is meant to be zero.
SAME_SETTING, NO_SETTING = 1e-5, 1e-12
# A schedule may lead or lag by this share of what it moves in one update.
WITHIN_AN_UPDATE = 0.9

# First weights that were drawn may differ in mean and spread by this many standard errors, and by this share besides,
# which covers weights in half precision.
STANDARD_ERRORS, FIRST_WEIGHTS = 8, 0.02
LEAST_SAMPLE = 16  # Fewer values say nothing about their spread.
# First weights that two commands load or compute. One of them may have rounded them to bf16 on the way.
SAME_FIRST_VALUES = 5e-3
# Buffers and copies of the model may differ by this share of how far they have moved, plus their own rounding.
STATE = 0.02
# A buffer holds sums over activations, so it may be this much noise and nothing else.
BUFFER_NOISE = 1e-5

# What a checkpoint restores has the same bits, unless the script converts it on the way.
SAME_CHECKPOINT = 1e-6

# A task's metrics come from the same batches in every layout.
METRIC = 1e-5
# A printed number, beyond its printed digits: at the same weights, and where only the gradients agree.
PRINTED, PRINTED_WITH_DRIFT = 1e-3, 2e-2


def is_a_sum_over(ranks: int, factor: float) -> bool:
    """`factor`: the mean of the ranks' gradients, over the reference's. Their sum is then about the reference's."""
    return ranks > 1 and math.isclose(factor * ranks, 1, rel_tol=FLIP)
