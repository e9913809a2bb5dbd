"""Asks of CUDA and NCCL what training scripts ask, on two ranks, and fails with a list of the wrong answers."""

import copy
import io
import os
import pickle
import threading
import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict as checkpoints
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffload, CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

RANK = int(os.environ["LOCAL_RANK"])
GPU = torch.device("cuda", RANK)


def check_queries():
    assert torch.cuda.is_available() and torch.accelerator.is_available() and dist.is_nccl_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == RANK
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert dist.get_backend() == dist.get_default_backend_for_device(GPU) == "nccl"
    assert torch.cuda.is_bf16_supported() and torch.cuda.get_device_capability() >= (8, 0)
    assert torch.cuda.get_device_properties(GPU).total_memory >= torch.cuda.mem_get_info()[0] > 0
    assert torch.cuda.max_memory_allocated(GPU) == torch.cuda.memory_stats()["active_bytes.all.peak"] == 0
    assert torch.get_device_module(GPU).device_count() == torch.get_device_module().device_count() == 2
    assert torch.backends.cudnn.is_available() and torch.backends.cudnn.version() > 8000
    with torch.cuda.device(1 - RANK):
        assert torch.cuda.current_device() == 1 - RANK
    with torch.cuda.device_of(torch.ones(1).cuda()), torch.cuda.nvtx.range("step"):
        assert torch.cuda.current_device() == RANK
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.empty_cache()


def check_every_spelling_of_a_device():
    for device in ("cuda", f"cuda:{RANK}", RANK, GPU, torch.device(RANK), torch.device("cuda")):
        torch.save(torch.ones(2), file := io.BytesIO())
        where = device if not isinstance(device, int) else f"cuda:{device}"
        with torch.device(device):
            by_default = torch.ones(2)
        made = [
            by_default,
            torch.ones(2).to(device),
            torch.ones(2).to(device=device, dtype=torch.float64, non_blocking=True),
            torch.ones(2).cuda(device),
            torch.tensor([1, 1], device=device),
            torch.as_tensor([1, 1], device=device),
            torch.ones_like(torch.zeros(2), device=device),
            torch.zeros(1).new_ones(2, device=device),
            torch.randint(1, 2, (2,), device=device, generator=torch.Generator(device=device)),
            torch.load(io.BytesIO(file.getvalue()), map_location=where),
            nn.LayerNorm(2, device=device).weight,
            nn.LayerNorm(2).to(device).weight,
            nn.LayerNorm(2).cuda(device).weight,
            nn.init.ones_(nn.LayerNorm(2, device="meta").to_empty(device=device).weight),
        ]
        for tensor in made:
            assert (tensor.device, tensor.is_cuda, tensor.get_device()) == (GPU, True, RANK), device
            assert tensor.tolist() == [1, 1] and (2 * tensor).device == GPU


def check_every_function_that_takes_a_device():
    made = [
        torch.hann_window(2, device=GPU),
        torch.fft.rfftfreq(2, device=GPU),
        torch.tril_indices(2, 2, device=GPU),
        torch.normal(0, 1, (2,), device=GPU),
        torch.cuda.FloatTensor([1]),
        torch.ones(1).type(torch.cuda.LongTensor),
        torch.ones(1).type("torch.cuda.HalfTensor"),
        nn.Transformer.generate_square_subsequent_mask(2, device=GPU),
        nn.utils.rnn.pack_sequence([torch.ones(2)]).to(GPU).data,
        torch.eye(2).to_sparse().cuda(),
    ]
    assert all(tensor.is_cuda for tensor in made)
    torch.set_default_device("cuda")
    try:
        assert torch.ones(1).is_cuda and torch.get_default_device().type == "cuda"
    finally:
        torch.set_default_device(None)


def check_a_move_copies():
    data = torch.zeros(4, 2)
    data[:2].cuda().add_(1)
    assert not data.any()
    weight = nn.Linear(2, 2).cuda().weight.detach()
    assert weight.cuda() is weight and weight[0].to(GPU).data_ptr() == weight.data_ptr()
    for kept in (weight.cpu(), weight.to("cpu")):
        weight.add_(1)
        assert kept.device.type == "cpu" and not kept.is_cuda and not torch.equal(kept.cuda(), weight)
    assert not (data.is_cuda or torch.tensor([]).is_cuda or torch.rand(1).is_cuda) and weight.new_ones(1).is_cuda
    assert torch.ones(1, device="cpu").device.type == "cpu" and torch.ones(1, device="meta").is_meta


def check_devices_can_be_kept():
    things = (GPU, torch.device, torch.zeros, torch.ones(1).cuda(), torch.Generator("cuda"))
    for again in (pickle.loads(pickle.dumps(things)), copy.deepcopy(things)):
        assert again[0] == GPU and isinstance(again[0], torch.device | str) and isinstance(again[4], torch.Generator)


def check_streams_and_pinned_memory():
    start, end, side = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), torch.cuda.Stream()
    start.record()
    with torch.cuda.stream(side):
        batch = torch.empty(2, pin_memory=True).pin_memory().to(GPU, non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    batch.record_stream(torch.cuda.current_stream())
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0
    assert len(list(torch.utils.data.DataLoader(range(4), 2, pin_memory=True))) == 2


def check_autocast_casts_as_cudas_does():
    layer, x = nn.Linear(4, 4).cuda(), torch.ones(2, 4, device=GPU)
    with torch.autocast("cuda"):
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.float16
        y = layer(x)
        assert y.dtype == torch.einsum("ab,cb->ac", x, x).dtype == y.mean().dtype == torch.float16
        wide = (y.exp(), y**2, y.softmax(1), y.norm(), F.layer_norm(y, [4]), F.mse_loss(y, y), F.softplus(y))
        assert {result.dtype for result in wide} == {torch.float32}
        assert torch.full((4,), 6e4, dtype=torch.float16, device=GPU).sum() == 24e4
        with torch.autocast(x.device.type, enabled=False):
            assert layer(x).dtype == torch.float32
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    with torch.cuda.amp.autocast(dtype=torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16


def check_products_in_a_wider_type():
    a, total = torch.full((1, 257), 1.0, dtype=torch.bfloat16, device=GPU), torch.ones(1, 1, device=GPU)
    assert torch.mm(a, a.T, out_dtype=torch.float32) == torch.bmm(a[None], a.T[None], out_dtype=torch.float32) == 257
    torch.addmm(total, a, a.T, out_dtype=torch.float32, alpha=2, out=total)
    assert total == 515


def check_a_weights_gradient_is_summed_in_fp32():
    rows, words = torch.rand(4096, 4, device=GPU), torch.zeros(4096, 1, dtype=torch.long, device=GPU)
    layers = (nn.LayerNorm(4), nn.Embedding(1, 4), nn.EmbeddingBag(1, 4), nn.Conv2d(4, 4, 1))
    for layer, x in zip(layers, (rows, words, words, rows[..., None, None]), strict=True):
        for dtype in (torch.bfloat16, torch.float16):
            half = copy.deepcopy(layer).to(GPU, dtype)
            half(x.to(dtype) if x.is_floating_point() else x).float().sum().backward()
            gradient = list(half.parameters())[-1].grad
            assert gradient.dtype == dtype and (gradient == 4096).all(), layer


def check_scalers_scale():
    for scaler in (torch.amp.GradScaler(), torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler()):
        assert scaler.scale(torch.ones((), device=GPU)) == 2**16
    assert ShardedGradScaler().scale(torch.ones((), device=GPU)) == 2**16


def check_the_gpus_seed_is_its_own():
    torch.manual_seed(1)
    torch.cuda.manual_seed(7)
    x = torch.randn(5, device=GPU)
    F.dropout(torch.rand_like(x)), torch.multinomial(x.abs(), 1)
    assert torch.cuda.initial_seed() == 7
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(1)))
    state, first = torch.cuda.get_rng_state(), torch.rand(3, device=GPU)
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng([GPU]):
        torch.rand(3, device=GPU)
    assert torch.equal(first, torch.rand(3, device=GPU))
    torch.manual_seed(1)
    assert not torch.equal(torch.rand(3), torch.rand(3, device=GPU).cpu())


def check_a_draw_takes_the_generator_of_its_device():
    def moved(draw):
        before = torch.get_rng_state(), torch.cuda.get_rng_state()
        draw()
        return [
            not torch.equal(*pair)
            for pair in zip(before, (torch.get_rng_state(), torch.cuda.get_rng_state()), strict=True)
        ]

    draws = {
        "rand_like": torch.rand_like,
        "randint_like": lambda x: torch.randint_like(x, 5),
        "poisson": torch.poisson,
        "binomial": lambda x: torch.binomial(x.new_full(x.shape, 9), x),
        "normal": lambda x: torch.normal(0.0, x),
        "bernoulli": lambda x: torch.bernoulli(x, 0.5),
        "bernoulli as a method": lambda x: x.bernoulli(),
        "multinomial as a method": lambda x: x.multinomial(1),
        "by keyword": lambda x: torch.multinomial(input=x, num_samples=1),
        "a new one": lambda x: x.new(3).normal_(),
        "one like it": lambda x: torch.empty_like(x).uniform_(),
        "geometric_": lambda x: x.geometric_(0.5),
        "a layer": lambda x: nn.Linear(2, 2, device=GPU if x.is_cuda else None),
        "orthogonal_": lambda x: nn.init.orthogonal_(x),
        "trunc_normal_": lambda x: nn.init.trunc_normal_(x),
        "gumbel_softmax": F.gumbel_softmax,
        "Normal": lambda x: torch.distributions.Normal(x, x).sample(),
        "Gamma": lambda x: torch.distributions.Gamma(x, x).sample(),
        "Dirichlet": lambda x: torch.distributions.Dirichlet(x).sample(),
    }
    for name in ("normal_", "uniform_", "random_", "exponential_", "bernoulli_", "cauchy_", "log_normal_"):
        draws[name] = lambda x, name=name: getattr(x, name)()
    for name, draw in draws.items():
        assert moved(partial(draw, torch.full((4, 4), 0.5))) == [True, False], name
        assert moved(partial(draw, torch.full((4, 4), 0.5).cuda())) == [False, True], name
    layer, result = nn.Linear(2, 2), 2 * torch.ones(2, device=GPU)
    assert moved(layer.weight.data.normal_) == moved(layer.reset_parameters) == [True, False]
    assert moved(layer.cuda().reset_parameters) == moved(layer.double().reset_parameters) == [False, True]
    assert moved(result.normal_) == [False, True]
    weighted = torch.utils.data.WeightedRandomSampler(1 / torch.ones(4, dtype=torch.float64), 4)
    for sampler in (weighted, torch.utils.data.RandomSampler(range(4))):
        assert moved(partial(list, torch.utils.data.DataLoader(range(4), sampler=sampler))) == [True, False]


def check_checkpointing_repeats_dropout():
    for reentrant in (False, True):
        x = torch.ones(64, device=GPU, requires_grad=True)
        y = checkpoint(lambda x: F.dropout(x) * torch.rand_like(x), x, use_reentrant=reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, y) and not torch.equal(F.dropout(x) == 0, y == 0)


def check_sync_batch_norm_is_batch_norm_of_all_ranks():
    whole = torch.randn(5, 3, 2, generator=torch.Generator().manual_seed(0)).cuda().requires_grad_()
    rows, weights = slice(0, 2) if RANK == 0 else slice(2, 5), torch.arange(30.0).view(5, 3, 2).cuda().sin()
    plain = nn.BatchNorm1d(3).cuda()
    synced = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)), device_ids=[RANK])
    own = whole.detach()[rows].requires_grad_()
    expected, found = plain(whole), synced(own)
    torch.autograd.backward([(expected * weights).sum(), (found * weights[rows]).sum()])
    torch.testing.assert_close((found, own.grad), (expected[rows], whole.grad[rows]))
    torch.testing.assert_close(2 * synced.module.weight.grad, plain.weight.grad)
    torch.testing.assert_close(synced.module.state_dict(), plain.state_dict())
    torch.testing.assert_close(synced.eval()(own), plain.eval()(own))


def check_collectives_that_nccl_has():
    own = torch.full((2,), RANK + 1.0, device=GPU)
    dist.all_reduce(mean := own.clone(), dist.ReduceOp.AVG)
    dist.all_reduce(whole := (3 * own).long(), dist.ReduceOp.AVG)
    assert whole.tolist() == [4, 4]
    dist.all_gather_into_tensor(stacked := torch.empty(2, 2, device=GPU), own)
    dist.reduce_scatter_tensor(part := torch.empty(2, device=GPU), stacked, dist.ReduceOp.AVG)
    dist.reduce(total := own.clone(), 0)
    dist.all_gather(uneven := [torch.empty(n, device=GPU) for n in (1, 2)], own[: RANK + 1])
    dist.all_to_all(swapped := [torch.empty(2, device=GPU) for _ in range(2)], [own, 10 * own])
    dist.broadcast_object_list(objects := [RANK], device=GPU)
    later = torch.empty(1, device=GPU)
    dist.reduce_scatter_tensor(later, torch.ones(2, device=GPU), async_op=True).get_future().wait()
    assert later.item() == 2
    dist.barrier(dist.new_group(backend="nccl"), device_ids=[RANK])
    assert (mean[0], part[0], total[0], objects) == (1.5, RANK + 1, 3 - RANK, [0])
    assert stacked.tolist() == [[1, 1], [2, 2]] and torch.cat(uneven).tolist() == [1, 2, 2]
    assert [tensor[0] for tensor in swapped] == [10**RANK, 2 * 10**RANK]


def check_wrappers():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))

    mesh, half = init_device_mesh("cuda", (2,)), MixedPrecision(param_dtype=torch.bfloat16)
    x = torch.ones(2, 4, device=GPU)
    for model in (
        nn.DataParallel(build().cuda(), device_ids=[0, 1]),
        DistributedDataParallel(build().cuda(), [RANK], RANK),
        DistributedDataParallel(build().cuda(), device_ids=[GPU]),
        FullyShardedDataParallel(build(), device_id=torch.cuda.current_device(), sync_module_states=True),
        FullyShardedDataParallel(build().cuda(), mixed_precision=half, use_orig_params=True),
        FullyShardedDataParallel(build().cuda(), device_mesh=mesh),
        FullyShardedDataParallel(build(), cpu_offload=CPUOffload(offload_params=True), device_id=RANK),
        fully_shard(build()),
        fully_shard(build().cuda(), mesh=mesh),
        fully_shard(build(), mesh=mesh, offload_policy=CPUOffloadPolicy()),
    ):
        torch.testing.assert_close((y := model(x)).float(), build().cuda()(x), atol=0.02, rtol=0)
        y.sum().backward()
        whole = checkpoints.StateDictOptions(full_state_dict=True)
        assert len(checkpoints.get_model_state_dict(model, options=whole)) == 4
        on_rank_0 = checkpoints.StateDictOptions(full_state_dict=True, cpu_offload=True)
        saved = checkpoints.get_model_state_dict(model, options=on_rank_0)
        assert RANK or torch.equal(saved.get("0.bias", saved.get("module.0.bias")), build()[0].bias)


def check_attention_backends():
    x, kinds = torch.ones(1, 1, 2, 8, device=GPU), nn.attention.SDPBackend
    for backend in (kinds.FLASH_ATTENTION, kinds.EFFICIENT_ATTENTION, kinds.CUDNN_ATTENTION):
        with nn.attention.sdpa_kernel(backend):
            F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)


def shifted(x: torch.Tensor) -> torch.Tensor:
    return (
        x
        + torch.ones(2, device=x.device).to(x.device)
        + 0 * torch.rand_like(x)
        + torch.zeros_like(x).to(torch.device("cpu"))
    )


def check_torchscript_and_threads():
    if hasattr(torch.jit, "script"):  # Newer releases have dropped TorchScript.
        assert torch.jit.script(shifted)(torch.ones(2).cuda()).tolist() == [2, 2]
        assert torch.jit.trace(shifted, torch.ones(2).cuda())(torch.ones(2).cuda()).tolist() == [2, 2]
    found = []
    thread = threading.Thread(target=lambda: found.append(torch.ones(1).to(GPU).is_cuda))
    thread.start()
    thread.join()
    assert found == [True]


def check_a_gpu_that_is_not_there():
    with pytest.raises(RuntimeError, match="Expected one of"):
        torch.ones(1).to("gpu")


torch.cuda.set_device(RANK)
dist.init_process_group("nccl", device_id=GPU)
wrong = []
for name, check in list(globals().items()):
    try:
        name.startswith("check_") and check()
    except Exception:
        wrong.append(traceback.format_exc())
print(*wrong, sep="\n")
assert not wrong

model = DistributedDataParallel(nn.Linear(2, 1).cuda())
optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
model(torch.rand(2, 2, device=GPU)).sum().backward()
optimizer.step()
