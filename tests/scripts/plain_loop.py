"""A DDP loop that labels the words of ragged sentences. It is correct, until --with names a habit or a fault."""

import argparse
import contextlib
import os
import random
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sibling import Sentences, pad
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--accum", type=int, default=1)
parser.add_argument("--amp", default="fp32")
parser.add_argument("--with", dest="habits", default="")
args = parser.parse_args()
habits = set(args.habits.split("+"))
has = habits.__contains__

if has("no_group"):
    rank, world = 0, 1
else:
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
if not has("unseeded"):
    torch.manual_seed(rank if has("own_weights") else 0)

data = Sentences(72 if has("ragged_epoch") else 64, equal_lengths=has("plain_mean"))
middle = nn.Dropout(0.3) if has("dropout") else nn.Identity()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.hidden, self.out = nn.Embedding(30, 12), nn.Linear(12, 20), nn.Linear(20, 3)
        self.middle = middle
        self.norm = nn.BatchNorm1d(20) if has("batch_norm") else nn.Identity()

    def forward(self, words):
        return self.out(self.middle(self.norm(self.hidden(self.embed(words)).flatten(0, 1)).tanh()))


net = Tagger()
by_hand = has("by_hand") or has("no_group")
model = net if by_hand else nn.parallel.DistributedDataParallel(net)
if has("data_parallel"):
    model = nn.DataParallel(net)
if has("scripted"):
    net.hidden = torch.jit.script(net.hidden)
if has("compile"):
    model = torch.compile(model)
if has("bucket_clip"):

    def clip_then_reduce(_, bucket):
        gradient = bucket.buffer()
        gradient.mul_((0.01 / gradient.norm()).clamp(max=1) / world)
        return dist.all_reduce(gradient, async_op=True).get_future().then(lambda done: done.value()[0])

    if world > 1:
        model.register_comm_hook(None, clip_then_reduce)
for p in net.parameters() if has("clamp_in_hook") else ():
    p.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
if has("compress"):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model.register_comm_hook(None, fp16_compress_hook)


class SyncsInItsStep(torch.optim.AdamW):
    def step(self):
        all_reduce()
        clip()
        super().step()


if has("zero"):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.AdamW, lr=0.01)
else:
    kind = SyncsInItsStep if has("syncs_in_step") else torch.optim.AdamW
    optimizer = kind(net.parameters(), lr=0.01, fused=has("fused") or None)
second = torch.optim.SGD(net.out.parameters(), lr=0.01) if has("two_optimizers") else None
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
amp = "fp32" if has("ignores_amp") else args.amp
scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (22 if has("overflow") else 12), enabled=amp == "fp16")
shards = (1, 0) if has("no_sharding") else (world, rank)
sampler = DistributedSampler(data, *shards, shuffle=not has("no_shuffle"), seed=rank if has("own_shuffle") else 1)
batch = args.batch * (world if has("kept_batch") else 1)
alone = has("sampler_only_in_ddp") and world == 1
loader = DataLoader(
    data, batch, shuffle=alone, sampler=None if alone else sampler, collate_fn=pad, num_workers=2 * has("workers")
)


def piece_loss(logits, tags, tokens, pieces):
    if has("negatives"):
        firsts = F.normalize(logits.view(len(tags), -1, 3)[:, :2], dim=-1)
        return F.cross_entropy(firsts[:, 0] @ firsts[:, 1].T * 5, torch.arange(len(tags))) / pieces
    tags = tags.flatten()
    if has("hand_written"):
        each = -logits.float().log_softmax(-1).gather(1, tags.clamp(min=0)[:, None])[:, 0] * (tags >= 0)
        summed = each.sum()
    else:
        summed = F.cross_entropy(logits, tags, reduction="sum")
    if has("plain_mean") and not has("hand_written"):
        return F.cross_entropy(logits, tags) / pieces
    if has("piece_mean") or has("plain_mean"):
        return summed / (tags >= 0).sum() / pieces
    return summed if has("divide_later") else summed * world / tokens


def clip(threshold=0.05):
    if has("clip_by_hand"):
        norm = torch.stack([p.grad.norm() for p in net.parameters()]).norm()
        for p in net.parameters():
            p.grad.mul_((threshold / norm).clamp(max=1))
    elif has("clamp"):
        for p in net.parameters():
            p.grad.clamp_(-threshold / 10, threshold / 10)
    else:
        nn.utils.clip_grad_norm_(net.parameters(), threshold)  # line: clip


def all_reduce():
    for p in net.parameters() if by_hand and world > 1 else ():
        dist.all_reduce(p.grad)
        p.grad /= 1 if has("sum_over_ranks") else world


def update(window):
    tokens = sum((tags >= 0).sum() for _, tags in window)
    if world > 1 and not has("local_count"):
        dist.all_reduce(tokens)
    elif world > 1:
        tokens = tokens * world
    pieces = args.accum if has("always_full") else len(window)
    for i, (words, tags) in enumerate(window):
        if has("label_noise"):
            tags = torch.where((tags >= 0) & (torch.rand(tags.shape) < 0.2), 0, tags)
        if has("python_noise"):
            tags = tags.clamp(max=random.choice([1, 2]))
        hold = not by_hand and (has("never_sync") or (i < len(window) - 1 and not has("sync_always")))
        quiet = model.no_sync if hold else contextlib.nullcontext
        with contextlib.nullcontext() if has("no_sync_late") else quiet():
            with torch.autocast("cpu", {"bf16": torch.bfloat16, "fp16": torch.float16}.get(amp), amp != "fp32"):
                loss = piece_loss(model(words), tags, tokens, pieces)
            loss = loss * (args.accum if has("undivided") else 1)
            if has("penalty") or has("penalty_each_time"):
                loss = loss + 1e-3 * sum(p.square().sum() for p in net.parameters()) / (pieces if has("penalty") else 1)
            if has("clear_each_time"):
                optimizer.zero_grad()  # line: clear
            with quiet():
                scaler.scale(loss).backward()
        if has("clip_each_time"):
            clip()
        if has("schedule_each_time") and i:
            schedule.step()
    if has("clip_early"):
        clip()
    if not has("syncs_in_step"):
        all_reduce()
    for p in net.parameters() if has("divide_later") else ():
        p.grad *= world / tokens
    if has("tamper") and world > 1:
        net.hidden.weight.grad.neg_()
    if not has("no_clip"):
        if not has("no_unscale"):
            scaler.unscale_(optimizer)
        if not (has("clip_each_time") or has("clip_early")):
            clip(0.05 * (world if has("other_threshold") else 1))
    if not has("never_step"):
        scaler.step(optimizer)
        scaler.update()
    if second:
        second.step()
    if rank == 0 or not has("schedule_on_rank_0"):
        schedule.step()
    if not has("never_clear"):
        optimizer.zero_grad()


def accuracy():
    hits = torch.zeros(2)
    net.eval()
    with torch.no_grad():
        for words, tags in DataLoader(data, 8, sampler=range(rank, len(data), world), collate_fn=pad):
            hits += torch.stack([(net(words).argmax(1) == tags.flatten()).sum(), (tags >= 0).sum()])
    net.train()
    everyones = hits.clone()
    if world > 1:
        dist.all_reduce(everyones)
    if has("local_mean"):
        return float(hits[0] / hits[1])
    return float((hits if has("local_hits") else everyones)[0] / everyones[1])


print("starting in", os.getcwd())
if has("crash") and rank == world - 1:
    raise KeyError("a mistake of the script's own")
if has("exit") and rank == world - 1:
    sys.exit(7)
if has("hang") and rank == 1:
    time.sleep(3600)
for epoch in range(4 if has("overflow") else 2):
    if not has("no_set_epoch"):
        sampler.set_epoch(epoch)
    window = []
    for i, piece in enumerate(loader):
        window.append(piece)
        early = has("early_step") and i == 0
        if len(window) == args.accum or early or (i == len(loader) - 1 and not has("drop_last_window")):
            update(window)
            window = []
    value = accuracy()
    if rank == 0:
        print({"epoch": epoch, "Accuracy": round(value, 4)})
if os.environ.get("SAVE_WEIGHTS_TO") and rank == 0:
    torch.save(net.state_dict(), f"{os.environ['SAVE_WEIGHTS_TO']}-{world}.pt")
if has("wandb"):
    import wandb

    print("wandb is disabled:", wandb.init(project="mine").disabled)
