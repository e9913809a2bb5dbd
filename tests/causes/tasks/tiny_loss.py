"""So small a loss underflows in fp16 even with a scaler."""

# keys: amp=bf16,fp16
# expect: equivalent if amp=bf16
# expect: differs precision_loss

from mlp import Net, cross_entropy, examples

from sweepgrad import Task


def task(size=48):
    return Task(Net, examples(size), lambda model, batch: 1e-12 * cross_entropy(model, batch).float())
