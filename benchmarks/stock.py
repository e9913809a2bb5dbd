"""The stock stack: Hydra's multirun, ranks spawned for each cell, and one offline W&B run per cell."""

import tempfile

import hydra
import torch
import torch.distributed as dist
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf
from plain import train

ConfigStore.instance().store("config", {"world_size": 1, "accum_steps": 1, "amp": "fp32", "sync": "last", "steps": 30})


def rank_main(rank: int, config: dict, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=config["world_size"])
    run = None
    if rank == 0:
        import wandb

        run = wandb.init(mode="offline", project="stock", config=config)
    train(config["accum_steps"], config["amp"], config["sync"], config["steps"], run and run.log)
    if run:
        run.finish()
    dist.destroy_process_group()


@hydra.main(config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(rank_main, (OmegaConf.to_container(config), folder), nprocs=config.world_size)


if __name__ == "__main__":
    main()
