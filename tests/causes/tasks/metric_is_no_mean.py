"""F1 cannot be averaged over batches, least of all on held-out examples that are sorted by class."""

# expect: equivalent
# says: The held-out f1 is wrong: it is no mean
# says: Task.predict and Task.score

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def metrics(model, batch):
    said, true = model(batch[0]).argmax(1) < 3, batch[1] < 3
    return accuracy(model, batch) | {"f1": 2 * (said & true).sum() / (said.sum() + true.sum()).clamp(min=1)}


def task():
    held_out = sorted(examples(100, seed=1), key=lambda example: example[1])
    return Task(Net, examples(48), cross_entropy, eval=held_out, metrics=metrics)
