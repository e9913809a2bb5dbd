"""A small causal transformer that predicts the next character of English lines from Python's own help topics."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sweepgrad.task import Task

VOCABULARY = 96  # 0 starts a line; 1 to 95 are printable ASCII
IGNORED = -100
Batch = tuple[Tensor, Tensor]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Padding comes last in a line, so the causal mask already hides it.
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.mix(attended))
        return x + self.dropout(self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, length: int, dropout: float) -> None:
        super().__init__()
        self.characters = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(0.1 * torch.randn(length, width))
        self.blocks = nn.Sequential(*(Block(width, 2, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.characters(tokens) + self.positions[: tokens.shape[1]]))


def lines(length: int) -> list[str]:
    """Each line of prose, cut to its first few words so that lengths are ragged. The order is fixed."""
    prose = (line.split() for name in sorted(topics) for line in topics[name].splitlines())
    sentences = [words for words in prose if len(words) >= 6 and sum(map(str.isalpha, words)) >= 5]
    cut = (" ".join(words[: 2 + i % 6])[:length] for i, words in enumerate(sentences))
    return [line for line in dict.fromkeys(cut) if line.isascii() and line.isprintable()]


def collate(examples: list[str]) -> Batch:
    encoded = [torch.tensor([0] + [ord(character) - 31 for character in line]) for line in examples]
    inputs = pad_sequence([line[:-1] for line in encoded], batch_first=True)
    return inputs, pad_sequence([line[1:] for line in encoded], batch_first=True, padding_value=IGNORED)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), ignore_index=IGNORED)


def count(batch: Batch) -> Tensor:
    return (batch[1] != IGNORED).sum()


def metrics(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    return {"accuracy": (model(batch[0]).argmax(-1) == batch[1]).sum() / count(batch)}


def task(width: int = 32, layers: int = 1, length: int = 24, dropout: float = 0.0) -> Task:
    examples = lines(length)
    held_out = examples[::16][:125]
    return Task(
        model=lambda: Transformer(width, layers, length, dropout),
        train=[line for i, line in enumerate(examples) if i % 16],
        eval=held_out,
        loss=loss,
        count=count,
        metrics=metrics,
        collate=collate,
    )
