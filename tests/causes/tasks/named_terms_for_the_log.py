"""A dict as one returns it for a logger: the total beside its parts, and an accuracy."""

# expect: equivalent
# says: The loss term loss equals the sum of the others
# says: The loss term accuracy has no gradient

from mlp import Net, accuracy, cross_entropy, examples

from sweepgrad import Task


def loss(model, batch):
    terms = {"class": cross_entropy(model, batch), "size": model(batch[0]).square().mean()}
    return {"loss": sum(terms.values())} | terms | {"accuracy": accuracy(model, batch)["accuracy"] + 1}


def task():
    return Task(Net, examples(48), loss)
