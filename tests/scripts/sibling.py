"""The data of plain_loop.py, in a module of its own as a user's would be."""

import torch
from torch.nn.utils.rnn import pad_sequence


class Sentences(torch.utils.data.Dataset):
    def __init__(self, count, equal_lengths):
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
