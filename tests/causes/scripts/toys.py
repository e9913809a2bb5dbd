"""The small models and data sets that the scripts in this folder train."""

import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset


class Sentences(Dataset):
    """Sentences of random words, with a tag for each word."""

    def __init__(self, count, equal_lengths=False):
        generator = torch.Generator().manual_seed(7)
        lengths = [6] * count if equal_lengths else torch.randint(2, 12, (count,), generator=generator).tolist()
        self.words = [torch.randint(1, 30, (length,), generator=generator) for length in lengths]

    def __len__(self):
        return len(self.words)

    def __getitem__(self, index):
        return self.words[index], self.words[index] % 3


def pad(examples):
    words, tags = zip(*examples, strict=True)
    return pad_sequence(words, batch_first=True), pad_sequence(tags, batch_first=True, padding_value=-100)


class Tagger(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.embed, self.hidden, self.out = nn.Embedding(30, 12), nn.Linear(12, 20), nn.Linear(20, 3)
        self.middle = middle or nn.Identity()

    def forward(self, words):
        return self.out(self.middle(self.hidden(self.embed(words)).flatten(0, 1)).tanh())


def windows(batches, size):
    """The micro-batches of each update. The last window may be short."""
    batches = iter(batches)
    while window := list(itertools.islice(batches, size)):
        yield window


@torch.no_grad()
def count_hits(net, data):
    """The right tags and all tags, in this rank's share of the data."""
    share = range(dist.get_rank(), len(data), dist.get_world_size()) if dist.is_initialized() else None
    counts = torch.zeros(2)
    net.eval()
    for words, tags in DataLoader(data, 8, sampler=share, collate_fn=pad):
        counts += torch.stack([(net(words).argmax(1) == tags.flatten()).sum(), (tags >= 0).sum()])
    net.train()
    return counts


def print_accuracy(net, data):
    counts = count_hits(net, data)
    if dist.is_initialized():
        dist.all_reduce(counts)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print({"Accuracy": round(float(counts[0] / counts[1]), 4)})


def labelled_points(count):
    return [(x, x[:3].argmax()) for x in torch.randn(count, 5)]


def classifier():
    return nn.Sequential(nn.Linear(5, 24), nn.Tanh(), nn.Linear(24, 3))


def sine_points(count):
    return [{"x": x, "labels": x[:2].sin()} for x in torch.randn(count, 6)]


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 24), nn.GELU(), nn.Linear(24, 2))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}
