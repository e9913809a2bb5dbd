"""Two small classifiers. Neither lets padding count, or an example's output would depend on its batch."""

from torch import Tensor, nn


class BagOfWords(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.words = nn.EmbeddingBag(vocabulary, width, padding_idx=0)
        self.head = nn.Linear(width, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.words(tokens))[:, 0]


class Convolutional(nn.Module):
    def __init__(self, vocabulary: int, width: int, dropout: float) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width, padding_idx=0)
        self.neighbours = nn.Conv1d(width, width, kernel_size=3, padding=1)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(width, 1))

    def forward(self, tokens: Tensor) -> Tensor:
        real = (tokens > 0)[:, None]
        features = self.neighbours(self.words(tokens).mT * real).relu() * real
        return self.head(features.sum(2) / real.sum(2))[:, 0]
