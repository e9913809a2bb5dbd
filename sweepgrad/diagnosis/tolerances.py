"""The limits that decide a verdict, with their reasons. tests/causes/test_tolerances.py names cases that pin them."""

# Sums of the same numbers in another order. Faults in clearing, syncing or clipping are near 1.
SAME_SUM = 2e-5
# Weights that were copied are equal, and one update at any usual learning rate moves them further than this.
SAME_WEIGHTS = 1e-5
# The smallest factor on a loss that is called a fault: what it is measured through holds to about 1e-5.
LEAST_FACTOR = 1e-3
# A clip with a threshold this high only measures the norm.
NEVER_FIRES = 1e6

# A script's twin is always fed this many updates from the first. After them it has missed some, and so may carry other
# state in its own variables. Up to a watched number, the weights then rest.
FIRST_UPDATES = 3
# A script's gradient against its twin's, in each parameter. Another batch shape rounds differently, by about 1e-6.
ROUNDING = 1e-4
# A parameter whose true gradient is zero, such as a bias before a norm, holds this much of the whole as noise.
# One whose gradient is not well above that cannot be judged.
ROUNDING_OF_THE_WHOLE = 1e-6
# Where ROUNDING is passed, the twin is run again with its weights nudged by this much, and the gradient may differ by
# REPEATS times as much as it then does. The nudge is larger than rounding, so that it flips the same ReLUs.
NUDGE = 2e-6
REPEATS = 8
# One flipped ReLU or maximum moves a gradient by less than KINK nearly always, and never by FLIP. Luck does not repeat,
# so a gap below these counts only if it shows in several updates, or if a factor or a reweighting explains it.
KINK, FLIP = 2e-2, 0.2
# An explanation is exact if it leaves this share of the gap.
EXACT = 0.02
# A limit above this cannot vouch for a gradient.
BLIND = 0.25
# A task's split check in fp32, and its first gradient against the reference's, each rest on a single batch.
KINK_IN_A_TASK = 1e-2
# Format 1 compared a script's gradient only as a whole. This was its limit in the first update.
FORMAT_1 = 5e-3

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

# An optimizer's move of FSDP's shards against that of whole weights. Muon's bf16 products differ by a few percent.
STEP_OF_SHARDS = 0.1

# Buffers and copies of the model may differ by this share of how far they have moved, plus their own rounding.
STATE, STATE_ROUNDING = 0.02, 4e-7
# A buffer holds sums over activations, so it may be this much noise and nothing else.
BUFFER_NOISE = 1e-5

# A task's metrics come from the same batches in every layout.
METRIC = 1e-5
# A printed number, beyond its printed digits: at the same weights, and where only the gradients agree.
PRINTED, PRINTED_WITH_DRIFT = 1e-3, 2e-2
