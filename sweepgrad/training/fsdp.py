"""A task's model under fully_shard, made exact for empty micro-batches and unused parameters.

Each block's forward and backward are collectives, so every rank must run the same blocks in the same order. A rank
that is about to do otherwise stops, and the cell starts again with the model sharded as a single block.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from sweepgrad.errors import TaskError
from sweepgrad.measure.patching import wrap
from sweepgrad.measure.shards import Shard
from sweepgrad.runtime import randomness
from sweepgrad.runtime.group import Group
from sweepgrad.runtime.numerics import out_of_memory
from sweepgrad.runtime.shards import gathered
from sweepgrad.runtime.snapshot import Snapshot
from sweepgrad.runtime.terms import Terms
from sweepgrad.training import lost_writes
from sweepgrad.training.loader import MicroBatch
from sweepgrad.training.replica import Objective, Replica


class ShardingRefused(Exception):
    """fully_shard does not take this model. The text is torch's."""


class OutOfStep(Exception):
    """The blocks ran otherwise than for the first batch."""


class _Root(nn.Module):
    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, means: Callable[[], Terms]) -> Terms:
        return means()


class _TaskShard(Shard):
    def __init__(self, parameter: Tensor, owner: Any) -> None:
        super().__init__(parameter, owner)
        self.shared_with = self.shared_with or (0,)  # Even one rank keeps an unreduced gradient apart from its shard.

    def unreduced(self) -> Tensor | None:
        return self.owner.unsharded_param.grad


class Sharded(Replica):
    def __init__(
        self, objective: Objective, group: Group, blocks: list[str], spare: MicroBatch, give_up: Callable[[], None]
    ) -> None:
        """`spare` is a micro-batch that is the same on all ranks. It runs with no weight wherever a rank has none.

        `give_up` is called before an error that sharding block by block may have caused.
        """
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # blocks.py has looked for what it warns of.
        self.blocks, self._spare, self._give_up = blocks, spare, give_up
        self._root: Any = _Root(objective)
        modules = list(map(objective.model.get_submodule, blocks))
        self._places = [(m, name, p) for m in objective.modules() for name, p in m._parameters.items() if p is not None]
        before = [(module, type(module), set(vars(module))) for module in modules]
        for parameter in objective.parameters():  # as DDP does
            dist.broadcast(parameter.detach(), 0)
        states = self._shard([*modules, self._root], group.device)
        super().__init__(objective, group)

        self._plain: dict[Tensor, Tensor] = {getattr(module, name): p for module, name, p in self._places}
        self._sharded = {plain: parameter for parameter, plain in self._plain.items()}
        self._additions = [_Additions(*one, state) for one, state in zip(before, states, strict=False)]
        self._free_the_whole()
        self._groups = [state._fsdp_param_group for state in states if state._fsdp_param_group]
        self._owners = {owner.sharded_param: owner for one in self._groups for owner in one.fsdp_params}
        self._root_state = states[-1]
        self._idle: contextlib.ExitStack | None = None  # puts back what the spare batch changed
        self._syncing, self._done = True, 0
        self._program: list[tuple[str, int]] = []  # the collectives of one micro-batch
        self._learning = False
        self._leaves: dict[Tensor, Tensor] = {}  # the gathered copy of each trainable parameter
        self._hooks = contextlib.ExitStack()
        self.looks_for_writes = False  # to a gathered copy, which takes a pass over this rank's weights
        for number, one in enumerate(self._groups):
            wrap(one, "unshard", functools.partial(self._gather, number))
            wrap(one, "reshard", functools.partial(self._free, number))
            wrap(one, "post_backward", functools.partial(self._reduce, number))
            wrap(one, "wait_for_unshard", self._timed)
            wrap(one, "finalize_backward", self._timed)
        self.share_buffers()
        lost_writes.watch()

    def _wrap(self) -> None:
        """One micro-batch with no weight shows the collectives of any."""
        self._hooks.close()
        for parameter, owner in self._owners.items():
            if hasattr(owner, "_unsharded_param"):
                owner.unsharded_param.requires_grad_(parameter.requires_grad)
        for one in self._groups:
            one._init_mp_dtypes()
        randomness.seed_all("try out")
        compiled, self.compiled, self._program, self._learning = self.compiled, None, [], True
        self._backward(functools.reduce(torch.add, self.forward(MicroBatch(None, {}), True).values()))
        self.compiled, self._learning = compiled, False
        self._leaves = {p: self._owners[p].unsharded_param for p in self.trainable}
        for index, leaf in enumerate(self._leaves.values()):
            self._hooks.enter_context(leaf.register_hook(functools.partial(self._arrived, index)))

    @staticmethod
    def _shard(modules: list[nn.Module], device: torch.device) -> list[Any]:
        assert dist.group.WORLD is not None
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
        try:
            states = [fully_shard(module, mesh=mesh)._get_fsdp_state() for module in modules]
            states[-1]._lazy_init()
        except (ValueError, RuntimeError, AssertionError) as error:
            if out_of_memory(error):
                raise
            raise ShardingRefused(str(error)) from error
        return states

    def forward(self, micro: MicroBatch, sync: bool) -> Terms:
        self._root.set_requires_gradient_sync(sync)
        self._syncing, self._done = sync, 0
        if micro.batch is None:
            self._idle = contextlib.ExitStack()
            self._idle.enter_context(randomness.put_back())
            self._idle.callback(Snapshot(self.objective.model, weights=False).restore)
        with self._blaming_the_blocks():
            return self._watched(self._root(lambda: self._means(micro)), micro.counts)

    def _means(self, micro: MicroBatch) -> Terms:
        """Inside the root, so that a backward from any of them starts its collectives."""
        run = self._spare if self._idle else micro
        means = self._every_term(self.objective(run.batch, self.compiled), run.counts)
        if any(isinstance(mean, DTensor) for mean in means.values()):
            raise OutOfStep("The loss read a block's weights outside that block's forward.")
        if self._idle:
            never = torch.zeros((), dtype=torch.bool, device=self.group.device)
            return {name: torch.where(never, mean, 0) for name, mean in means.items()}
        return means

    def _backward(self, loss: Tensor) -> None:
        self._count_a_sync()
        with self._blaming_the_blocks():
            loss.backward()
            self._expect("end", 0)
        if self._idle:
            self._idle.close()
        self._idle = None

    def sync(self) -> None:
        self._root.set_requires_gradient_sync(True)
        self._syncing, self._done = True, -1
        self._count_a_sync()
        # As a backward would have set it. Newer releases of torch insist on that.
        self._root_state._state_ctx.manual_backward_finalization_active = False
        self._root_state._root_post_backward_final_callback()

    def _count_a_sync(self) -> None:
        if self._syncing:
            self.traffic.syncs, self.traffic.norms = self.traffic.syncs + 1, []

    def _arrived(self, index: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None and self._idle:
            return torch.zeros_like(gradient)  # It is zero already, unless the spare batch gave NaN.
        if gradient is not None:
            self.used.add(index)
        return None

    def _gather(self, number: int, original: Callable[..., Any], *args: Any) -> None:
        if not self._groups[number].is_unsharded:
            self._expect("gather", number)
        self._timed(original, *args)

    def _free(self, number: int, original: Callable[[], None]) -> None:
        if self.looks_for_writes and self._groups[number].is_unsharded:
            for owner in self._groups[number].fsdp_params:
                lost_writes.look_at(self.weight(owner.sharded_param))
        original()

    def _reduce(self, number: int, original: Callable[..., Any], *args: Any) -> None:
        self._expect("reduce", number)
        owners = self._groups[number].fsdp_params
        leaves = [owner.unsharded_param for owner in owners if owner.sharded_param.requires_grad]
        for leaf in leaves:
            if leaf.grad is None:  # FSDP would leave it out, and another rank might not.
                leaf.grad = torch.zeros_like(leaf)
        if self._syncing and leaves:
            self.traffic.norms.append(torch.nn.utils.get_total_norm([leaf.grad for leaf in leaves]).float())
        self._timed(original, *args)

    def _timed(self, original: Callable[..., Any], *args: Any) -> None:
        with self.stopwatch("communication"):
            original(*args)

    def _expect(self, what: str, number: int) -> None:
        if self._learning:
            self._program.append((what, number))
        elif self._done >= 0 and self.blocks and self.group.rank_info.world_size > 1:
            if self._program[self._done : self._done + 1] != [(what, number)]:
                raise OutOfStep(OutOfStep.__doc__)
            self._done += 1

    @contextlib.contextmanager
    def _blaming_the_blocks(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.blocks and not (isinstance(error, TaskError) or out_of_memory(error)):
                self._give_up()
            raise

    def zero_grad(self) -> None:
        for parameter in (*self.parameters, *self._leaves.values()):
            parameter.grad = None

    def holders(self, parameters: list[Tensor]) -> list[Tensor]:
        """Until it is reduced, a rank's own gradient is kept whole."""
        leaves = [self._leaves[p] for p in parameters if p in self._leaves]
        return leaves if leaves and leaves[0].grad is not None else parameters

    def weight(self, parameter: Tensor) -> Shard:
        return _TaskShard(parameter, self._owners[parameter])

    def plain(self, parameter: Tensor) -> Tensor:
        return self._plain[parameter]

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        for parameter, plain in self._plain.items():
            values = gathered(parameter.detach())
            plain.requires_grad_(parameter.requires_grad)
            plain.data = values if self.group.rank_info.world_size > 1 else values.clone()
        self._show(sharded=False)
        yield
        self._show(sharded=True)
        self._free_the_whole()

    @contextlib.contextmanager
    def as_trained(self) -> Iterator[None]:
        self._show(sharded=True)
        yield
        self._show(sharded=False)

    def _show(self, sharded: bool) -> None:
        for module, name, plain in self._places:
            setattr(module, name, self._sharded[plain] if sharded else plain)
        for additions in self._additions:
            additions.swap()

    def _free_the_whole(self) -> None:
        for plain in self._plain.values():
            plain.grad, plain.data = None, plain.new_empty(0)


class _Additions:
    """What fully_shard did to a block, apart from its parameters. `swap` takes it off, or puts it on again."""

    def __init__(self, block: nn.Module, kind: type, attributes: set[str], state: Any) -> None:
        self.block, self.kind = block, kind
        self.names, self.attributes = set(vars(block)) - attributes, dict[str, Any]()
        self.handles = (state._pre_forward_hook_handle, state._post_forward_hook_handle)
        self.hooks: list[Any] = [lambda *_: None] * 2

    def swap(self) -> None:
        block, own = self.block, vars(self.block)
        block.__class__, self.kind = self.kind, type(block)
        taken = {name: own.pop(name) for name in self.names if name in own}
        own.update(self.attributes)
        self.attributes = taken
        for place, handle in enumerate(self.handles):
            hooks = handle.hooks_dict_ref()
            hooks[handle.id], self.hooks[place] = self.hooks[place], hooks[handle.id]
