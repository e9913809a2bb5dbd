"""A DDP loop whose ranks part, or only seem to, in the way that its first argument names.

A comment such as `# <- barrier` marks the line that the answer must name for that way.
"""

import concurrent.futures
import contextlib
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SLOW_S = 7  # longer than any proof takes
way, batch = sys.argv[1], int(sys.argv[2])
on_gpus = torch.cuda.is_available() and "MOCK_CUDA_GPUS" in os.environ
dist.init_process_group("nccl" if on_gpus else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", rank) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 4), torch.randint(3, (48,)))
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(device)
if way == "evaluates_through_ddp":
    net.register_buffer("scale", torch.ones(5, device=device))
if way in ("fsdp", "saves_in_a_thread"):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net, mesh=dist.device_mesh.init_device_mesh(device.type, (world,)))
else:
    model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch, sampler=sampler)
other_group = dist.new_group()
last = rank == world - 1


def ones(count=1, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device=device)


def faults():
    if way == "barrier" and rank == 0:
        dist.barrier()  # <- barrier
    if way == "sizes":
        dist.all_reduce(ones(1000 + 1000 * rank))  # <- sizes
    if way == "gathered_sizes":
        dist.all_gather([ones(3 + rank) for _ in range(world)], ones(3 + rank))  # <- gathered_sizes
    if way == "types":
        dist.all_reduce(ones(2, torch.int32 if rank else torch.float32))  # <- types
    if way == "roots":
        dist.broadcast(ones(), src=rank)  # <- roots
    if way == "objects" and rank == 0:
        dist.all_gather_object([None] * world, "loss")  # <- objects
    if way == "functional" and last:
        functional.all_reduce(ones(7), "sum", dist.group.WORLD).sum().item()  # <- functional
    if way == "groups":
        for group in (other_group, None)[:: 1 if rank else -1]:
            dist.all_reduce(ones(), group=group)  # <- groups
    if way == "new_group" and rank == 0:
        dist.all_reduce(ones(), group=dist.new_group())  # <- new_group
    if way == "both_receive":
        dist.recv(ones(), (rank + 1) % world)  # <- both_receive
    if way == "fsdp" and rank == 0:
        net[0].weight.full_tensor().sum().item()  # <- fsdp
    if way == "evaluates_through_ddp":
        if rank == 0:
            with torch.no_grad():
                model(ones(4))  # <- evaluates_through_ddp
        dist.barrier()
    if way == "exits" and last:
        sys.exit()
    if way == "swallows":
        try:
            ones(2)[5 * rank].item()
            dist.all_reduce(ones(2))
        except IndexError:
            dist.barrier()  # <- swallows


def harmless():
    if way == "slow_beside_an_open_call":  # Each has a call open that the other lacks, and rank 0 is not waiting.
        if rank == 0:
            work = dist.all_reduce(ones(), group=other_group, async_op=True)
            time.sleep(SLOW_S)
            dist.all_reduce(ones())
            work.wait()
        else:
            dist.all_reduce(ones())
            dist.all_reduce(ones(), group=other_group)
    if way == "slow_thread":
        if rank == 0:
            later = threading.Timer(SLOW_S, dist.barrier)
            later.start()
            dist.barrier(other_group)
            later.join()
        else:
            dist.barrier()
            dist.barrier(other_group)
    if way == "branches":
        if rank > 0:
            dist.barrier()
        if rank == 0:
            dist.barrier()
            dist.broadcast_object_list(["a long word"], 0)
            dist.all_reduce(ones(2))
            dist.gather(ones(), [ones() for _ in range(world)], 0)
        else:
            dist.broadcast_object_list([None], 0)
            dist.all_reduce(0 * ones(2))
            dist.gather(ones(), None, 0)
        dist.monitored_barrier()
        dist.all_gather_object([None] * world, "x" * 100 * rank)
        dist.all_to_all_single(
            ones(world * (rank + 1)), ones(sum(range(world + 1))), [rank + 1] * world, [*range(1, world + 1)]
        )
        dist.all_reduce(torch.eye(4)[rank:].sum(0).to_sparse())
        if rank == 0:
            with contextlib.suppress(RuntimeError, ValueError):
                dist.all_gather([ones(2)], ones(2))
    if way == "messages" and world > 1:
        if rank == 0:
            for _ in range(2 * (world - 1)):
                dist.recv(ones(4))
            dist.send(ones(), 1, tag=2)
        else:
            dist.send(ones(4), 0)
            dist.send(ones(4), 0)
        if rank == 1:
            dist.recv(ones(), 0, tag=2)
    if way == "in_a_pool":
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(dist.all_reduce, ones(), group=other_group).result()
    if way == "swapped":
        for name in ("loss", "hits")[:: 1 if rank else -1]:
            if name == "loss":
                dist.all_reduce(ones())
            else:
                dist.all_reduce(2 * ones())
    if way == "raises" and last:
        raise KeyError("a mistake of the script's own")
    if way == "sleeps" and last:
        print("process", os.getpid(), flush=True)
        time.sleep(3600)


try:
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for x, y in loader:
            F.cross_entropy(model(x.to(device)), y.to(device)).backward()  # <- exits, leaves_early
            optimizer.step()
            optimizer.zero_grad()
        if epoch == 0:
            faults()
            harmless()
        if way == "leaves_early" and last:
            break
finally:
    if way == "cleans_up":
        dist.barrier()
    if way == "saves_in_a_thread":  # Only rank 0 waits for it. For the others, Python does at exit.
        import torch.distributed.checkpoint as checkpoint

        saving = checkpoint.async_save(model.state_dict(), checkpoint_id="checkpoint", process_group=other_group)
        if rank == 0:
            saving.result()
    else:
        dist.destroy_process_group()
