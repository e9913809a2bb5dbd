"""Keep chance and low precision out of a replay, so that any two layouts must give the same gradient.

Outside the code that picks the examples, torch's draws are replaced by constants, and every other generator starts
each micro-batch from one seed. The code that picks the examples keeps the stream that it would have had.
"""

import contextlib
import os
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from sweepgrad.ledger import Replay, Role, Seen
from sweepgrad.measure.importing import when_imported
from sweepgrad.measure.patching import users_frames, wrap
from sweepgrad.runtime import generators, randomness
from sweepgrad.runtime.batches import tensors
from sweepgrad.runtime.modes import without_our_modes
from sweepgrad.runtime.numerics import without_tf32

FIRST_SEED = 0x5EED5EED  # no script's choice
ZEROS_GATHERING = "deepspeed.runtime.zero.partitioned_param_coordinator"
DEEPSPEEDS_PRECISION = ("fp16", "bf16", "bfloat16", "amp", "torch_autocast", "data_types", "communication_data_type")


class Holding:
    def __init__(self, order: Replay, fact: Callable[..., None]) -> None:
        self.fact = fact
        self._seeded = (0, 0)  # the generators' state when they were last held
        self.order, self.exact, self.begun = order, order.role != Role.LOW, False
        self.frozen = randomness.FrozenInEagerMode()
        self.frozen.keep_fp32 = self.exact
        self._own_states: list[tuple[Any, Any]] = []  # of the script's generators, while they are held
        randomness.seed_all(FIRST_SEED)
        torch.cuda.manual_seed_all(FIRST_SEED)  # This waits for CUDA to start.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # for cuBLAS and cuDNN, whoever calls them
        os.environ["TRITON_F32_DEFAULT"] = "ieee"
        self._without_tf32 = without_tf32()
        self._without_tf32.__enter__()
        self._unseeded = dict(zip((random, np.random), generators.GLOBAL, strict=True))  # by the script
        for module in self._unseeded:
            wrap(module, "seed", partial(self._seed, module))
        wrap(FSDPParamGroup, "unshard", self._unshard)
        wrap(FlatParamHandle, "unshard", self._unshard)
        when_imported(
            ZEROS_GATHERING, lambda m: wrap(m.PartitionedParameterCoordinator, "fetch_sub_module", self._unshard)
        )
        if self.exact:
            wrap(torch.autocast, "__enter__", _without_autocast)
            # A script may allow only attention kernels that refuse fp32.
            wrap(torch._C, "_set_sdp_use_math", lambda original, enabled: original(True))
            wrap(nn.parallel.DistributedDataParallel, "__init__", self._new_ddp)
            wrap(FSDPParam, "__init__", self._new_shards)
            wrap(FlatParamHandle, "__init__", self._new_shards)
            wrap(MixedPrecision, "__init__", _without_half)
            wrap(MixedPrecisionPolicy, "__init__", _without_half)
            when_imported("deepspeed", self._deepspeed_in_fp32)

    def _deepspeed_in_fp32(self, deepspeed: ModuleType) -> None:
        def configure(original: Callable[..., Any], config: Any, entries: dict[str, Any]) -> None:
            original(config, {key: value for key, value in entries.items() if key not in DEEPSPEEDS_PRECISION})

        def place(original: Callable[..., Any], engine: Any, model: nn.Module) -> None:
            self.widen_a_module(model)
            original(engine, model)

        wrap(deepspeed.DeepSpeedConfig, "_initialize_params", configure)
        wrap(deepspeed.DeepSpeedEngine, "_configure_distributed_model", place)
        wrap(deepspeed.zero.Init, "_set_dtype", lambda original, init, config, _: original(init, config, torch.float32))

    def _seed(self, module: ModuleType, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._unseeded.pop(module, None)
        original(*args, **kwargs)

    def _let_the_ranks_part(self) -> None:
        """All ranks were seeded alike, to build what the twin builds. By themselves they would draw other examples."""
        of_torch = [torch.default_generator, *randomness.OF_THE_STAND_IN] if torch.initial_seed() == FIRST_SEED else []
        if rank := int(os.environ["RANK"]):
            for number, generator in enumerate([*of_torch, *self._unseeded.values()]):
                generators.seed(generator, FIRST_SEED + 8 * rank + number)
            if of_torch and not randomness.OF_THE_STAND_IN:
                torch.cuda.manual_seed_all(FIRST_SEED + rank)

    def _new_ddp(self, original: Callable[..., Any], ddp: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        self.widen_a_module(module)
        original(ddp, module, *args, **kwargs)

    def _new_shards(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.widen(tensors([args, kwargs]))
        original(*args, **kwargs)

    def _unshard(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """FSDP and ZeRO 3 gather weights, which ties no example to another."""
        gathered = self.frozen.gathered
        original(*args, **kwargs)
        self.frozen.gathered = gathered

    @without_our_modes()
    def widen(self, some: Iterable[Tensor]) -> None:
        """Weights and inputs in half precision become fp32."""
        if not self.exact:
            return
        for tensor in some:
            is_packed = getattr(tensor, "quant_state", None) is not None  # bitsandbytes may keep 4 bits in bf16's place
            if tensor.dtype in randomness.HALF and tensor.grad_fn is None and not is_packed:
                tensor.data = tensor.data.float()

    def widen_a_module(self, module: nn.Module) -> None:
        self.widen([*module.parameters(), *(() if self.order.keeps_buffers else module.buffers())])

    def begin(self) -> None:
        """The model and the data, which need real randomness, exist by now."""
        self.begun = True
        if not self.order.dataset_size:  # A sampler's shuffle may be meant to be the same on all ranks.
            self._let_the_ranks_part()
        if self.order.again and not self.order.passes:  # The script's own seed would give the same draws again.
            randomness.seed_all("again", int(os.environ["RANK"]))
        self.frozen.__enter__()
        self.between_micro_batches()

    def adopt(self, *roots: Any) -> None:
        """Finds the generators that these objects, and the script's variables, hold."""
        held = bool(self._own_states)
        self._release()
        variables = [v for frame in users_frames() for name, v in frame.f_locals.items() if not name.startswith("__")]
        known = {id(generator) for generator in randomness.OWN_GENERATORS}
        randomness.OWN_GENERATORS += [g for g in generators.held_by(*roots, *variables) if id(g) not in known]
        if held:
            self._hold()

    def _hold(self) -> None:
        self._own_states = self._own_states or [(g, generators.get_state(g)) for g in randomness.every_generator()]
        varied = () if self.frozen.quantile is None else (str(self.frozen.quantile),)
        randomness.seed_all("held", int(self.order.again), *varied)
        self._seeded = randomness.state()

    def _note_draws(self, before_the_model: bool) -> None:
        """Since the generators were last held."""
        now = randomness.state() if self._own_states else self._seeded
        if now != self._seeded and before_the_model:
            self.fact(Seen.DRAWS, "before the model")
        if now[1] != self._seeded[1] or self.frozen.escaped:
            self.fact(Seen.DRAWS, "not held")

    def _release(self) -> None:
        while self._own_states:
            generators.set_state(*self._own_states.pop())

    def _in_the_loop(self, holds: str) -> None:
        """With no DataLoader, the loop's own code picks the examples."""
        self.frozen.holds = holds if self.order.at_the_model else "all"
        if self.order.passes and self.begun:
            self._hold()
        else:
            self._release()

    def between_micro_batches(self) -> None:
        self._in_the_loop("dropout")

    def before_forward(self, training: bool) -> None:
        if training:
            self._note_draws(before_the_model=True)
        self.frozen.holds = "all"
        self._hold()

    def after_forward(self, training: bool) -> None:
        if training:
            self._note_draws(before_the_model=False)
        self._in_the_loop("noise" if training else "dropout")

    def before_backward(self) -> None:
        self._note_draws(before_the_model=False)
        if self.frozen.met_float8:
            self.fact(Seen.FLOAT8)
        self.frozen.holds = "all"  # Checkpointing runs the forward again.

    @contextlib.contextmanager
    def picking_examples(self) -> Iterator[None]:
        holds, self.frozen.holds = self.frozen.holds, "dropout"
        self._release()
        try:
            yield
        finally:
            self._in_the_loop(holds)

    @contextlib.contextmanager
    def collating(self) -> Iterator[None]:
        """Inside `picking_examples`."""
        self.frozen.holds = "all" if self.order.holds_collate else "dropout"
        self._hold()
        try:
            yield
        finally:
            self.frozen.holds = "dropout"
            self._release()


def _without_half(original: Callable[..., Any], policy: Any, *args: Any, **kwargs: Any) -> None:
    original(policy, *args, **kwargs)
    vars(policy).update({name: None for name, value in vars(policy).items() if value in randomness.HALF})


def _without_autocast(original: Callable[..., Any], context: torch.autocast) -> Any:
    context._enabled = False
    return original(context)
