"""One process with no DataLoader. Its settings come from conf.yaml, through Hydra or by itself, or from click."""

import os

import torch
import wandb
from torch import nn


def train(width, lr, name):
    torch.manual_seed(0)
    net = nn.Linear(4, width)
    optimizer = torch.optim.SGD(net.parameters(), lr)
    run = wandb.init(config={"name": name})
    for _ in range(5):
        net(torch.ones(6, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save(net.state_dict(), os.path.join(run.dir, "net.pt"))
    run.summary["width"] = net.out_features
    run.log({"rate": optimizer.param_groups[0]["lr"]})


def from_a_config(config):
    train(config["model"]["width"], config["optim"]["lr"], config["name"])


if os.environ["PARSER"] == "hydra":
    import hydra

    hydra.main(".", "conf", version_base=None)(from_a_config)()
elif os.environ["PARSER"] == "yaml":
    import yaml

    with open(os.environ.get("CONFIG", "conf.yaml")) as file:
        from_a_config(yaml.safe_load(file))
else:
    import click

    flags = [click.Option([f"--{name}"], default=value) for name, value in {"width": 3, "lr": 0.1, "name": "a"}.items()]
    click.Command("train", params=flags, callback=train)()
