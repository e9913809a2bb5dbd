"""A user's project: a task, a module that only a `_target_` names, and config groups of every kind."""

FILES = {
    "mine.py": """
import torch
from hydra.utils import instantiate
from sweepgrad import Task

def task(model=None, scheduler=None, optimizer=None, data=None):
    assert type(model) is dict and instantiate(scheduler)(torch.optim.SGD([torch.zeros(1)], 0.1)).T_max == 7
    x = torch.randn(64, 4)
    examples = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
    return Task(lambda: instantiate(model), examples, lambda net, batch: (net(batch[0]) - batch[1]).square().mean(),
                eval=examples)
""",
    "nets.py": """
from torch import nn
from layers import activation

def mlp(depth, head=None):
    assert depth < 9, "too deep"
    return nn.Sequential(nn.Linear(4, 4), *(activation() for _ in range(depth)), nn.Linear(4, 1))
""",
    "layers.py": "from torch.nn import Tanh as activation\n",
    "conf/train.yaml": """
defaults:
  - model: small
  - scheduler@task_args.scheduler: cosine
  - _self_
task: mine.py
steps: 3
wandb: off
""",
    "conf/model/small.yaml": "# @package task_args.model\n_target_: nets.mlp\ndepth: 1\n",
    "conf/model/large.yaml": "# @package task_args.model\ndefaults: [{head: linear}]\n_target_: nets.mlp\ndepth: 2\n",
    "conf/model/head/linear.yaml": "Kind: linear\n",
    "conf/model/head/deep.yaml": "Kind: deep\n",
    "conf/scheduler/cosine.yaml": "_target_: torch.optim.lr_scheduler.CosineAnnealingLR\n_partial_: true\nT_max: 7\n",
    "conf/scheduler/floor.yaml": "defaults: [cosine]\neta_min: 1e-3\n",
    "conf/optimizer/adam.yaml": "_target_: torch.optim.Adam\nlr: 0.5\n",
    "conf/optimizer/rms.yaml": "_target_: torch.optim.RMSprop\nlr: 0.5\n",
    "conf/layout/one.yaml": "# @package _global_\nworld_size: 1\n",
    "conf/layout/two.yaml": "# @package _global_\nWorld-Size: 2\nlr: 0.1\n",
    "conf/task_args/data/here.yaml": "path: ${hydra:runtime.cwd}/${hydra:runtime.choices.model}\n",
    "conf/task_args/data/open.yaml": "path: ???\n",
    "conf/experiment/rates.yaml": "defaults:\n  - override /model: large\nlr: [0.1, 0.2]\n",
    "conf/experiment/models.yaml": "hydra:\n  sweeper:\n    params:\n      model: glob(*)\n",
}
CHOSEN = ["--config-dir=conf", "--config-name=train"]


def write(folder, files=FILES):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline="")
