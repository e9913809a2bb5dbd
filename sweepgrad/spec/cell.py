"""A cell: one point of the grid, validated and frozen. Each of its fields declares one key."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from sweepgrad.errors import BadInput
from sweepgrad.spec import addresses, launch, pasting, placeholders, rewrites, values
from sweepgrad.spec.keys import SAME, cell_key, keys_of, read_keys
from sweepgrad.spec.resuming import ResumeWords
from sweepgrad.spec.rewrites import Rewrite
from sweepgrad.spec.values import choice, flag, integer, optional, positive

BUILT_IN = ("text", "digits")
CHECKUP = "sweepgrad.tasks.checkup:task"  # what `sweepgrad doctor` runs
DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
INFERRED = ("world_size", "accum_steps", "effective_batch", "amp")
ONLY_UNDER = {"each_bucket": "ddp", "each_shard": "fsdp"}  # values of `clip`
OF_A_TRAINING = ("lr", "seed", "weight_decay")  # A script's flags for these are found, and its cells share an audit.
USUAL_STEPS, ENDLESS = 100, 2**31 - 1
OF_A_RANK = ("nodes", "local_rank")  # placeholders that are no keys


def _task(key: str, value: Any) -> str:
    return values.word(value) if values.word(value) in BUILT_IN else values.text(key, value)


def _arguments(key: str, value: Any) -> dict[str, Any]:
    """As ranks will get them, so that a dict's keys are text."""
    arguments = values.mapping(key, value)
    for name, argument in arguments.items():
        try:
            arguments[name] = json.loads(json.dumps(argument, allow_nan=False))
        except (TypeError, ValueError):
            fix = "a sweep's folder keeps arguments as JSON. Quote it as text, and convert it in the task."
            raise values.refuse(f"{key}.{name}", argument, fix) from None
    return arguments


def _interval(key: str, value: Any) -> int:
    return 0 if values.word(value) in values.OFF else integer(0)(key, value)


def _accumulation(key: str, value: Any) -> int | str:
    return "auto" if values.word(value) == "auto" else integer(1)(key, value)


def _count_or(*words: str) -> values.Reader:
    def read(key: str, value: Any) -> int | str:
        try:
            return values.word(value) if values.word(value) in words else integer(1)(key, value)
        except BadInput as error:
            raise BadInput(f"{error} A script also takes {' and '.join(words)}.") from None

    return read


def _names(key: str, value: Any) -> str | None:
    typed = optional(values.text, "false", "off")(key, ",".join(map(str, value)) if isinstance(value, list) else value)
    return ",".join(dict.fromkeys(filter(None, map(str.strip, (typed or "").split(","))))) or None


def _inferred(key: str, value: Any) -> str:
    typed = value if isinstance(value, list) else str(value).split("+")
    if len(typed) == 1 and values.word(typed[0]) in ("auto", "all", *values.OFF):
        return "none" if values.word(typed[0]) in values.OFF else values.word(typed[0])
    return "+".join(choice("auto", "all", "none", "flags", *INFERRED)(key, name) for name in typed) or "none"


def _command(key: str, value: Any) -> str | None:
    return optional(values.text, "false", "off")(key, pasting.tidy(key, value) if isinstance(value, str) else value)


def _other_command(key: str, value: Any) -> str | None:
    if isinstance(value, str) and not value.strip():
        raise values.refuse(key, "''", "give the command to compare with, in quotes, as in 'python old.py'.")
    return _command(key, value)


def _words_to_resume(key: str, value: Any) -> str | None:
    is_empty = isinstance(value, str) and not value.strip()
    words = "" if is_empty else optional(values.text, "false", "off")(key, value)
    ResumeWords.read(words or "")
    return words


class Skip(NamedTuple):
    """Why a cell cannot run."""

    id: str
    text: str


@dataclass(frozen=True)
class Cell:
    # What to train
    task: str | None = cell_key(
        "text",
        optional(_task),
        "What to train: `text`, `digits`, `file.py`, `file.py:function` or `package.module:function`.",
        reference=SAME,
        script="never",
        text="list",
    )
    task_args: dict[str, Any] = cell_key(
        {}, _arguments, "`+task_args.NAME=VALUE` goes to the task's function.", reference=SAME, script="never"
    )
    script: str | None = cell_key(
        None,
        _command,
        "Your own command line, in place of a task.",
        reference=SAME,
        script="directly",
        text="list",
    )
    script_args: dict[str, Any] = cell_key(
        {},
        _arguments,
        "`+script_args.NAME=VALUE` sets the script's own flag, Hydra key or value in its config file, or "
        "fills `{NAME}`.",
        reference=SAME,
        script="directly",
        text="list",
    )
    watch: str | None = cell_key(
        None,
        _names,
        "Numbers that the script prints or logs, to compare with the reference's, as in `watch=accuracy,val/loss`.",
        reference=SAME,
        script="directly",
        text="one",
    )
    flags_found: str | None = cell_key(
        None,
        optional(values.text),
        "Set by sweepgrad: the keys, such as `lr`, for which it has found the script's flag.",
        reference=SAME,
        script="directly",
        text="list",
    )
    infer: str = cell_key(
        "auto",
        _inferred,
        "Which of `world_size`, `accum_steps`, `effective_batch` and `amp` are read from the script's command: `all`, "
        "`none`, or some, as in `world_size+amp`. `auto` reads those at their defaults, if `script` names a launcher. "
        "`flags` reads no value, and only finds where the script takes yours. An audit or a search reads all that "
        "you do not set.",
        reference=SAME,
        script="directly",
        text="list",
    )
    rewrite: str | None = cell_key(
        None,
        optional(values.text, "false", "off"),
        "Values in your files that the script reads as others, as in `conf.yaml:3:13={micro_batch}` "
        "(file, line, column). The files stay as they are.",
        reference=SAME,
        script="directly",
        text="list",
    )
    against: str | None = cell_key(
        None,
        _other_command,
        "Another command, such as the script that this one was ported from. It is the reference, in place of the twin.",
        reference=None,
        script="directly",
        text="list",
    )
    python: str | None = cell_key(
        None,
        optional(values.text),
        "The path of another Python for the script. It is read from a pasted command.",
        reference=SAME,
        script="directly",
        text="list",
    )
    workdir: str | None = cell_key(
        None,
        optional(values.text),
        "The folder that the script runs in. It is read from a pasted command.",
        reference=SAME,
        script="directly",
        text="list",
    )
    launch: int | None = cell_key(
        None,
        optional(integer(1)),
        "Which of a shell script's launches to audit, if it has several.",
        reference=SAME,
        script="directly",
    )
    prepared: str | None = cell_key(
        None,
        optional(values.text),
        "Set by sweepgrad: the folder with what a shell script wrote before its launch. Each run starts from it.",
        reference=SAME,
        script="directly",
        text="list",
    )
    resume_with: str | None = cell_key(
        None,
        _words_to_resume,
        "The words that make the script resume, as in `--resume out/last.pt`, or `''` if it does so by itself. It is "
        "then started again from a checkpoint, and compared with the run that went on. A long run that was "
        "interrupted goes on with them.",
        reference=None,
        script="directly",
        text="list",
    )

    # The axes
    world_size: int = cell_key(
        1,
        integer(1, 65536),
        "The number of ranks. Those beyond the GPUs or cores share them. One machine takes 256.",
        reference=1,
        script="directly",
        title="ranks",
        also_called=("gpus", "devices", "nproc_per_node", "num_processes", "ranks"),
    )
    tensor_parallel: int = cell_key(
        1,
        integer(1, 65536),
        "How many of a script's ranks share each layer, and so one batch. It is read from a pasted command.",
        reference=1,
        script="directly",
    )
    accum_steps: int = cell_key(
        1,
        _accumulation,
        "Micro-batches for each rank and update. `auto` is as many as make `effective_batch` out of `micro_batch`.",
        reference=1,
        title="accum",
        also_called=("gradient_accumulation_steps", "accumulate_grad_batches", "grad_accum"),
    )
    amp: str = cell_key(
        "fp32",
        choice(
            "fp32", "bf16", "fp16", off="fp32", also=DTYPES | {f"torch.{name}": amp for name, amp in DTYPES.items()}
        ),
        "`bf16` is autocast. `fp16` is autocast with a GradScaler.",
        reference="fp32",
        also_called=("precision", "mixed_precision", "dtype", "fp16", "bf16"),
    )
    parallel: str = cell_key(
        "ddp",
        choice("ddp", "fsdp", also={"fsdp2": "fsdp", "fully_shard": "fsdp"}),
        "`ddp` keeps the whole model on every rank. `fsdp` shards weights, gradients and the optimizer's state, with "
        "`fully_shard`.",
        reference="ddp",
        also_called=("strategy", "sharding", "fsdp"),
    )
    compile: bool = cell_key(
        False,
        flag,
        "`true` runs the model and the loss through `torch.compile`. Compiling is left out of the timing.",
        reference=False,
        script="never",
        also_called=("torch_compile",),
    )
    clip: str = cell_key(
        "after_sync",
        choice(
            "after_sync",
            "none",
            faults={
                "each_micro": "clips the running sum after each backward",
                "each_micro_growing": "clips after each backward, at `max_norm` times the micro-batches so far",
                "before_sync": "each rank clips what it holds before the update's last all-reduce",
                "each_bucket": "a DDP communication hook clips each bucket. With `sync=never` the hook never runs, "
                "and nothing is clipped",
                "each_shard": "under FSDP, each rank clips its shard by that shard's own norm",
                "before_unscale": "clips gradients that still carry the loss scale. The other early clips allow for "
                "the scale",
            },
            off="none",
            hint=" The norm to clip at is max_norm.",
        ),
        "Where the gradient is clipped.",
        reference=lambda clip: "none" if clip == "none" else "after_sync",
    )
    max_norm: float = cell_key(
        1.0,
        positive("To turn clipping off, use clip=none."),
        "A gradient with a larger norm is scaled down to this one.",
        reference=SAME,
        also_called=("max_grad_norm", "grad_clip", "gradient_clip_val"),
    )
    sync: str = cell_key(
        "last",
        choice("last", "every", faults={"never": "every micro-batch runs inside `no_sync`"}, off="never"),
        "Which micro-batches all-reduce their gradient. With `last`, the others run inside `no_sync`.",
        reference="last",
    )
    loss_norm: str = cell_key(
        "count",
        choice(
            "count",
            faults={
                "mean_of_means": "every micro-batch weighs the same, whatever its count",
                "undivided": "the loss is `accum_steps` times too large",
                "divided_twice": "the loss is `accum_steps` times too small",
            },
        ),
        "What a micro-batch's loss weighs. With `count`, its share of the update's examples or tokens.",
        reference="count",
    )
    metrics: str = cell_key(
        "gathered",
        choice(
            "gathered",
            faults={
                "rank_local": "one rank's sums, divided by the whole set's count",
                "padded": "counts the repeats that a DistributedSampler pads with",
            },
        ),
        "How held-out metrics are put together over ranks.",
        reference="gathered",
    )

    # The run
    effective_batch: int = cell_key(
        64,
        integer(1),
        "Examples in the reference's update. A cell splits them over its ranks and micro-batches.",
        reference=SAME,
        also_called=("batch_size", "batch", "global_batch_size"),
    )
    micro_batch: int | None = cell_key(
        None,
        optional(integer(1), "auto"),
        "Follows from `effective_batch`. If set, it is kept, so the cell's batch grows with its layout, unless "
        "`accum_steps=auto`.",
        reference=None,
        also_called=("per_device_train_batch_size",),
    )
    steps: int | Literal["all"] = cell_key(
        USUAL_STEPS,
        _count_or("all"),
        "The number of updates. `all` runs a script to its own end, which is its default with `best_by` or "
        "`probe=false`.",
        reference=SAME,
        script="directly",
    )
    audit_steps: int | Literal["auto", "all"] = cell_key(
        "auto",
        _count_or("auto", "all"),
        "With a number, a script runs unchecked at its own speed, and gets the verdict of a separate audit of that "
        "many updates. `auto` is 100 in a sweep with `best_by` or over 1,000 `steps`, and else `all`.",
        reference=SAME,
        script="directly",
    )
    epochs: int | None = cell_key(
        None,
        optional(integer(1)),
        "If set, it replaces `steps`, so cells with different batches see the same examples.",
        reference=SAME,
    )
    eval_every: int = cell_key(
        25, _interval, "Updates between evaluations. 0 evaluates only at the start and the end.", reference=SAME
    )
    seed: int = cell_key(0, integer(0, 2**32 - 1), "Seeds the weights, the data's order and dropout.", reference=SAME)
    lr: float | None = cell_key(
        None,
        optional(positive(or_zero=True), "auto"),
        "Unset, the optimizer's own: 0.003 for AdamW and Adam, 0.1 for SGD. Parameter groups keep their ratios.",
        reference=SAME,
        also_called=("learning_rate",),
    )
    optimizer: str = cell_key(
        "auto",
        choice("auto", "adamw", "adam", "sgd", also={"none": "auto"}),
        "`auto` is the task's own, or else AdamW.",
        reference=SAME,
    )
    weight_decay: float | None = cell_key(
        None,
        optional(positive(or_zero=True), "auto"),
        "Unset, the optimizer's own: 0.01 for AdamW, and 0 for Adam and SGD. A task's groups with no decay keep none.",
        reference=SAME,
        also_called=("wd",),
    )
    schedule: str = cell_key(
        "constant",
        choice("constant", "linear", "cosine", off="constant"),
        "`linear` and `cosine` take the learning rate down to zero. Either replaces a task's own scheduler.",
        reference=SAME,
    )
    warmup_steps: int = cell_key(
        0, integer(0), "Updates of linear warm-up, before the schedule or on top of a task's own.", reference=SAME
    )
    num_workers: int = cell_key(
        0,
        integer(0, 256),
        "Processes that load and collate examples for each rank. They change the speed, and no number, so a task's "
        "reference takes the fewest in the sweep. A stream gets one at most.",
        reference=SAME,
        also_called=("workers", "dataloader_num_workers"),
    )
    device: str = cell_key(
        "auto",
        choice("auto", "cpu", "cuda", also={"gpu": "cuda"}),
        "`auto` takes GPUs if there are any.",
        reference=SAME,
        script="directly",
    )
    size: str = cell_key(
        "auto",
        choice("auto", "full", "small"),
        "`auto` audits a small copy of a script where the real job does not fit or would take long. `full` keeps the "
        "model, and `small` never does.",
        reference=SAME,
        script="directly",
    )
    shrunk: str | None = cell_key(
        None,
        optional(values.text),
        "Set by sweepgrad: the numbers that a small copy has in place of the command's.",
        reference=SAME,
        script="directly",
        text="list",
    )
    stand_in: bool = cell_key(
        True,
        flag,
        "A script is shown a GPU for each rank, and CPUs or shared GPUs stand in for those that are missing. With "
        "`false` it sees the machine as it is.",
        reference=SAME,
        script="directly",
    )
    gpus_shown: int | None = cell_key(
        None,
        optional(integer(1), "auto"),
        "The stand-in shows at least this many GPUs, for a script that will not start with fewer.",
        reference=SAME,
        script="directly",
    )
    files: str = cell_key(
        "protect",
        choice("protect", "in_place", off="in_place"),
        "With `protect`, what a script writes or deletes lands in its cell's folder, and your files stay as they are. "
        "With `in_place`, it writes where it likes.",
        reference=SAME,
        script="directly",
    )
    network: str = cell_key(
        "read",
        choice("read", "open"),
        "With `read`, a script may download, and nothing that it sends changes anything. With `open`, each cell's main "
        "run sends what it likes, and replays still send nothing.",
        reference=SAME,
        script="directly",
    )
    network_allow: str | None = cell_key(
        None,
        optional(addresses.read, "false", "off"),
        "Addresses that every run of a script may send to, such as an inference server: `HOST:PORT`, a URL or the path "
        "of a socket. Join several with `+`.",
        reference=SAME,
        script="directly",
        text="list",
    )
    probe: bool = cell_key(
        True,
        flag,
        "`false` checks no update, so the verdict is `inconclusive`. A script then runs as it would alone.",
        reference=SAME,
        script="directly",
    )
    save_weights: bool = cell_key(
        False, flag, "`true` keeps rank 0's final `state_dict` as `weights.pt`.", reference=SAME, script="never"
    )

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Cell:
        """From values as they were typed. Raises BadInput, naming the key, the value and the fix."""
        cell = read_keys(cls, given)
        if str(cell.accum_steps) == "auto":
            cell = replace(cell, accum_steps=cell._filling_accumulation())
        if cell.script is not None:
            if not (cell.is_pasted or cell.script_args):  # Its braces may be the script's own.
                cell.command()
            return replace(cell, task=None)
        if cell.task is None:
            raise BadInput("task=null leaves nothing to run: use text, digits or file.py, or set script=.")
        if cell.steps == "all":
            raise values.refuse("steps", "all", "a task has no end of its own. Give a number, or set epochs.")
        for name, value in values.leaves(cell.script_args).items():
            raise values.refuse(f"script_args.{name}", value, f"no script= is set. A task takes +task_args.{name}.")
        for name in ("watch", "rewrite", "against", "resume_with", "python", "workdir", "launch", "audit_steps"):
            if (value := getattr(cell, name)) != KEYS[name].default:
                raise BadInput(f"{name}={value} is for a script, but no script= is set. Remove it.")
        return cell

    def _filling_accumulation(self) -> int:
        if self.micro_batch is None:
            raise values.refuse(
                "accum_steps", "auto", "it follows from micro_batch. Set that to what fits on one rank."
            )
        if self.is_pasted:
            fix = "a launch command has a layout of its own. Give a number, or use {accum_steps} in a plain script=."
            raise values.refuse("accum_steps", "auto", fix)
        at_once = self.micro_batch * self.world_size
        steps, left = divmod(self.effective_batch, at_once)
        if left:
            near = " or ".join(str(count * at_once) for count in (steps, steps + 1) if count)
            raise BadInput(
                f"accum_steps=auto: effective_batch={self.effective_batch} is no multiple of micro_batch="
                f"{self.micro_batch} x world_size={self.world_size}. Use effective_batch={near}, or leave these cells "
                f"out with exclude=world_size={self.world_size},micro_batch={self.micro_batch}."
            )
        return steps

    @classmethod
    def restore(cls, stored: Mapping[str, Any]) -> Cell:
        """From settings in a sweep's folder. A key that did not exist when they were written gets its default."""
        if unknown := sorted(set(stored) - set(KEYS)):
            raise BadInput(f"This sweep was written by a later sweepgrad, which has {unknown[0]}=. Upgrade sweepgrad.")
        return cls(**stored)

    def value(self, key: str) -> Any:
        """Also of an argument, such as `task_args.NAME` or `script_args.NAME.INNER`."""
        name, *path = key.split(".")
        value = getattr(self, name)
        for part in path:
            value = value.get(part) if isinstance(value, dict) else None
        return value

    @property
    def last_update(self) -> int:
        return ENDLESS if self.steps == "all" else self.steps

    @property
    def watched(self) -> list[str]:
        return self.watch.split(",") if self.watch else []

    @property
    def is_plain(self) -> bool:
        """A script that runs without the recorder. Its verdict, if it gets one, is another cell's."""
        return self.script is not None and (not self.probe or isinstance(self.audit_steps, int))

    @property
    def pieces(self) -> int:
        """Micro-batches in one update, over all ranks."""
        return max(1, self.world_size // self.tensor_parallel) * self.accum_steps

    @property
    def batch(self) -> int:
        """Examples in one full update. A pinned micro-batch makes it grow with the layout."""
        return self.micro_batch * self.pieces if self.micro_batch else self.effective_batch

    @property
    def largest_piece(self) -> int:
        return -(-self.batch // self.pieces)

    @property
    def placeholders(self) -> set[str]:
        """The keys that reach the script through one."""
        texts = filter(None, (self.script, self.rewrite))
        return placeholders.names(" ".join(texts), PLACEHOLDERS) - set(OF_A_RANK)

    @property
    def own_placeholders(self) -> set[str]:
        """Without those of `flags_found`, which say nothing of how the script takes its layout."""
        return self.placeholders - set((self.flags_found or "").split("+"))

    @property
    def is_pasted(self) -> bool:
        """Its layout is still to be read from its command. The driver does that before it plans a sweep."""
        if self.script is None:
            return False
        if self.infer not in ("auto", "none") or launch.needs_a_shell(self.script, self.workdir):
            return True
        return launch.program(self.words())[0] is not None

    @property
    def has_commands_to_read(self) -> bool:
        return self.is_pasted or any((self.against, self.python, self.workdir, self.launch))

    @property
    def needs_protection(self) -> bool:
        """It may not run on a machine that has none."""
        return self.script is not None and (self.files, self.network) != ("in_place", "open")

    def reference(self) -> Cell | None:
        """The run that the user trusts; None for a script whose arguments cannot be turned into that run."""
        if self.against is not None or self.is_plain:  # The driver reads that command, or plans an audit.
            return None
        if self.script is not None:
            cannot_undo = self.accum_steps > 1 and "accum_steps" not in self.placeholders
            if cannot_undo or not (self.own_placeholders or self.tensor_parallel == self.world_size > 1):
                return None
        changes: dict[str, Any] = {
            name: key.reference(getattr(self, name)) if callable(key.reference) else key.reference
            for name, key in KEYS.items()
            if key.reference is not SAME
        }
        return replace(self, **changes)

    @property
    def layout(self) -> str:
        return f"{self.pieces} pieces (world_size={self.world_size} x accum_steps={self.accum_steps})"

    def impossible(self) -> Skip | None:
        """Why this cell cannot run, if that follows from its keys."""
        if self.script is None and (needed := ONLY_UNDER.get(self.clip, self.parallel)) != self.parallel:
            part = self.clip.removeprefix("each_")
            return Skip("no_such_clip", f"clip={self.clip} needs parallel={needed}: {self.parallel} has no {part}s.")
        if self.world_size % self.tensor_parallel:
            text = f"world_size={self.world_size} is no multiple of tensor_parallel={self.tensor_parallel}."
            return Skip("batch_uneven", f"{text} Choose one that is.")
        if self.batch < self.pieces:
            return Skip(
                "batch_too_small",
                f"{self.batch} examples cannot fill {self.layout}. Raise effective_batch to {self.pieces} or more.",
            )
        if "micro_batch" in self.placeholders and self.batch % self.pieces:
            return Skip(
                "batch_uneven",
                f"{{micro_batch}} is one number, and {self.batch} examples do not split evenly into {self.layout}. "
                f"Use an effective_batch that {self.pieces} divides.",
            )
        if self.script is not None and (uneven := self._filled()[2]):
            return Skip("batch_uneven", f"{uneven} is not a whole number here. Choose values that divide evenly.")
        return None

    def words(self, key: str = "script") -> list[str]:
        """Split as a shell would."""
        try:
            return shlex.split((getattr(self, key) or "").replace("\\\n", ""))
        except ValueError as error:
            raise BadInput(f"{key}= cannot be split into words: {error}. Quote it as you would in a shell.") from None

    def command(self) -> list[str]:
        """The script and its arguments with their placeholders filled in, without variables or a leading `python`."""
        words = launch.without_python(launch.split_variables(self._filled()[0])[1])
        if not words or words == ["-m"]:
            raise BadInput("script= names nothing to run: name a file, as in train.py, or a module, as in -m train.")
        return words

    def variables(self) -> dict[str, str]:
        """The VAR=value words in front of the script."""
        return launch.split_variables(self._filled()[0])[0]

    def rewrites(self) -> list[Rewrite]:
        return self._filled()[1]

    def _filled(self) -> tuple[list[str], list[Rewrite], str | None]:
        """The words, the rewrites, and a placeholder that did not come out even."""
        known = vars(self) | {"micro_batch": self.largest_piece} | _of_this_rank(self.world_size)
        settings = {name: known[name] for name in PLACEHOLDERS}
        script, numbers = placeholders.Filler("script", settings), placeholders.Filler("rewrite", settings)
        edits = [replace(edit, text=numbers.text(edit.text)) for edit in rewrites.parse(self.rewrite or "")]
        return script.words(self.words()), edits, script.uneven or numbers.uneven


def _of_this_rank(world_size: int) -> dict[str, int]:
    """Outside a rank, they are those of rank 0 on a single node."""
    spread = int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) < world_size
    nodes = os.environ.get("SLURM_STEP_NUM_NODES", 1) if spread else 1
    return {"nodes": int(nodes), "local_rank": int(os.environ.get("LOCAL_RANK", 0))}


KEYS = keys_of(Cell)
PLACEHOLDERS = [*(name for name, key in KEYS.items() if key.script != "never" and not key.text), *OF_A_RANK]
ARGUMENTS = ("task_args", "script_args")  # Any name may follow these, after a dot.
LAYOUT_KEYS = ("world_size", "accum_steps", "amp")  # These name a cell when no key varies.
OF_A_COMMAND = (
    "script",
    "rewrite",
    "flags_found",
    "infer",
    "python",
    "workdir",
    "launch",
    "prepared",
    "gpus_shown",
    "tensor_parallel",
    *INFERRED,
)  # what reading one sets
