"""The optimizers, schedules and clips of the generated loops, as source text. `params` lists what is trained."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Optimizer:
    lr: float
    setup: str
    step: str = "optimizer.step()"
    settings: tuple[str, ...] = ()  # Those of its groups that a schedule may set, beside the rate.


ADAMW = """
matrices = [p for p in params if p.dim() > 1]
vectors = [p for p in params if p.dim() == 1]
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0, "lr": 2.0 * lr}]
optimizer = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))
"""

SOFT_SIGN = """
class SoftSign(torch.optim.Optimizer):
    def __init__(self, params, lr, momentum, weight_decay):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                average = self.state[p].setdefault("average", torch.zeros_like(p))
                average.lerp_(p.grad, 1 - group["momentum"])
                p.mul_(1 - group["lr"] * group["weight_decay"])
                p.sub_(group["lr"] * average / (average.abs() + 0.01))

optimizer = SoftSign(params, lr, momentum=0.8, weight_decay=0.05)
"""

AVERAGING = """
class AveragingSGD(torch.optim.Optimizer):
    def __init__(self, params, lr, momentum):
        super().__init__(params, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                gradient = p.grad.clone()
                dist.all_reduce(gradient)
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                velocity.mul_(group["momentum"])
                velocity.add_(gradient / world)
                p.sub_(group["lr"] * velocity)

optimizer = AveragingSGD(params, lr, momentum=0.7)
"""

STEP_BY_HAND = """
with torch.no_grad():
    for p, velocity in zip(params, velocities):
        velocity.mul_(0.5)
        velocity.add_(p.grad)
        p.sub_(lr * velocity)
"""

BOTH = ("momentum", "weight_decay")
OPTIMIZERS = {
    "SGD": Optimizer(0.05, "optimizer = torch.optim.SGD(params, lr, momentum=0.9, weight_decay=0.01)", settings=BOTH),
    "Adam": Optimizer(0.01, "optimizer = torch.optim.Adam(params, lr)"),
    "AdamW": Optimizer(0.01, ADAMW, settings=("weight_decay",)),
    "RMSprop": Optimizer(0.002, "optimizer = torch.optim.RMSprop(params, lr, momentum=0.5)", settings=BOTH),
    "own optimizer": Optimizer(0.02, SOFT_SIGN, settings=BOTH),
    "averaging optimizer": Optimizer(0.05, AVERAGING, settings=("momentum",)),
    "no optimizer": Optimizer(0.1, "velocities = [torch.zeros_like(p) for p in params]", step=STEP_BY_HAND),
}


@dataclass(frozen=True)
class Schedule:
    setup: str = ""
    before_step: str = ""
    after_step: str = ""
    after_epoch: str = ""


def _scheduler(call: str, when: str = "after_step") -> Schedule:
    return Schedule(f"scheduler = torch.optim.lr_scheduler.{call}", **{when: "scheduler.step()"})


def _in_groups(setting: str, value: str) -> Schedule:
    return Schedule(before_step=f"for group in optimizer.param_groups:\n    group[{setting!r}] = {value}")


RATE_SCHEDULES = {
    "warm-up": _scheduler("LambdaLR(optimizer, lambda done: min(1.0, (done + 1) / 5.0))"),
    "cosine": _scheduler("CosineAnnealingLR(optimizer, T_max=updates)"),
    "rate by epoch": _scheduler("ExponentialLR(optimizer, gamma=0.7)", when="after_epoch"),
    "rate by hand": _in_groups("lr", "lr * (1 - 0.9 * step / updates)"),
}
SETTING_SCHEDULES = {
    "momentum": _in_groups("momentum", "0.5 + 0.3 * min(1.0, step / updates)"),
    "weight_decay": _in_groups("weight_decay", "0.1 * step / updates"),
}
SCHEDULES = {
    "constant": Schedule(),
    "shrinking rate": Schedule(after_step="lr = lr * 0.95"),  # For a loop with no optimizer.
    **RATE_SCHEDULES,
    **SETTING_SCHEDULES,
}

CLIP_BY_HAND = """
norm = sum(p.grad.square().sum() for p in params).sqrt()
factor = (0.25 / (norm + 1e-6)).clamp(max=1.0)
for p in params:
    p.grad.mul_(factor)
"""

CLIP_BY_GIVEN_NORM = """
norm = nn.utils.get_total_norm([p.grad for p in params])
nn.utils.clip_grads_with_norm_(params, 0.25, norm)
"""

# The thresholds are below every model's first gradients, so that each clip fires.
CLIPS = {
    "clip by norm": "nn.utils.clip_grad_norm_(params, 0.25)",
    "clip by value": "nn.utils.clip_grad_value_(params, 0.03)",
    "clip by hand": CLIP_BY_HAND,
    "clip by a given norm": CLIP_BY_GIVEN_NORM,
}

CHANGES_BY_HAND = {
    "decay by hand": "with torch.no_grad():\n    for p in params:\n        p.mul_(1 - 0.005)",
    "clamp by hand": "for p in params:\n    p.data.clamp_(-0.3, 0.3)",
}
