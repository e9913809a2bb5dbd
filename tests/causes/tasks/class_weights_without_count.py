"""A class-weighted mean, and no count to say so."""

# expect: differs mean_of_means
# says: Add count=
# has: first_step=1

from mlp import Net, accuracy, examples, weighted_cross_entropy

from sweepgrad import Task


def task(size=48):
    return Task(Net, examples(size), weighted_cross_entropy, eval=examples(23, seed=1), metrics=accuracy)
