"""A CUDA graph needs a real GPU, which is not the script's fault."""

# expect: inconclusive
# says: The script captures a CUDA graph

import torch
import torch.distributed as dist
from toys import classifier

dist.init_process_group("nccl")
model, x = classifier().cuda(), torch.ones(2, 5, device="cuda")
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    model(x)
