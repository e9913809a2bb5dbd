"""The models and data of the generated loops, as source text.

Each defines `inputs`, `targets` and, last, `net`. `examples` is the size of the data set.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    source: str
    loss: str  # The mean over a micro-batch's examples or tokens, from `output` and `y`.
    count: str = "len(y)"  # How many of those the micro-batch holds.
    ragged: bool = False  # Whether two micro-batches of one size can differ in that count.


MLP = """
inputs = torch.randn(examples, 6)
targets = 2 * (inputs @ torch.randn(6, 2)).tanh() + 0.5
net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 2))
"""

LAYER_NORM = """
inputs = torch.randn(examples, 8)
targets = (inputs @ torch.randn(8, 4)).argmax(1)
net = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))
"""

FROZEN = """
inputs = torch.randn(examples, 6)
targets = 2 * (inputs @ torch.randn(6, 3)).tanh() - 0.5

class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 12).requires_grad_(False)
        self.down = nn.Linear(6, 2, bias=False)
        self.up = nn.Linear(2, 12, bias=False)
        self.head = nn.Linear(12, 3)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.head(F.silu(self.base(x) + self.up(self.down(x))))

net = Adapted()
"""

CNN = """
targets = torch.randint(3, (examples,))
inputs = torch.randn(3, 1, 6, 6)[targets] + torch.randn(examples, 1, 6, 6)
net = nn.Sequential(
    nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
    nn.Conv2d(4, 6, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(54, 3),
)
"""

ATTENTION = """
tokens = (torch.randint(11, (examples, 1)) + torch.randint(1, 3, (examples, 9)).cumsum(1)) % 11
padding = torch.arange(8) >= torch.randint(2, 9, (examples, 1))
inputs = tokens[:, :-1].masked_fill(padding, 0)
targets = tokens[:, 1:].masked_fill(padding, -100)

class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.position = nn.Parameter(0.1 * torch.randn(8, 8))
        self.qkv = nn.Linear(8, 24)
        self.projection = nn.Linear(8, 8)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, x):
        hidden = self.embedding(x) + self.position
        query, key, value = self.qkv(hidden).chunk(3, dim=-1)
        hidden = hidden + self.projection(F.scaled_dot_product_attention(query, key, value, is_causal=True))
        return self.head(self.norm(hidden))

net = LanguageModel()
"""

MODELS = {
    "MLP": Model(MLP, "F.mse_loss(output, y)"),
    "LayerNorm": Model(LAYER_NORM, "F.cross_entropy(output, y, label_smoothing=0.1)"),
    "frozen base": Model(FROZEN, "(output - y).square().mean()"),
    "CNN": Model(CNN, "F.cross_entropy(output, y)"),
    "attention": Model(
        ATTENTION, "F.cross_entropy(output.flatten(0, 1), y.flatten())", count="(y != -100).sum()", ragged=True
    ),
}
