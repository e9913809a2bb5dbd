"""Scripts whose resume has a known answer. Each is scripts/resumes.py with some edits."""

from dataclasses import dataclass, field

from driving import SUPPORT, check, sweep

LAYOUT = ["world_size=2", "accum_steps=2", "effective_batch=16"]
SAVE = 'save("out/last.pt")'
WRITE = "torch.save(state, path)"
LOAD = "saved = torch.load(args.resume, weights_only=False)"
FIND = "if os.path.exists(args.resume):"
LOSS = "loss = F.cross_entropy(model(x), y)"
DONE = 'done = saved["done"]'
SCHEDULE = "LambdaLR(optimizer, lambda update: 1 - update / 20)"
SKIP = "skipped * args.accum if"
SEEDS = "torch.manual_seed(1 + rank), np.random.seed(rank), random.seed(rank)"


def without(part):
    return {f'{part}.load_state_dict(saved["{part}"])': "pass"}


def augmented(noise):
    return {"x = ROWS[index]": f"x = ROWS[index] + 0.1 * {noise}"}


NO_TORCH = {'torch.set_rng_state(saved["generators"][rank][0])': "pass"}
NO_NUMPY = {'np.random.set_state(saved["generators"][rank][1])': "pass"}
NO_PYTHON = {'random.setstate(saved["generators"][rank][2])': "pass"}
UNSEEDED = {"torch.manual_seed(0)\n": "", SEEDS: "pass"}
EACH_EPOCH = {"default=5": "default=4"}
RANDOM_ORDER = {
    "sampler=sampler, generator=torch.Generator()": "sampler="
    "torch.utils.data.SubsetRandomSampler(range(rank, len(data), ranks))"
}
NO_LOADER = {
    "batches = itertools.islice(loader, ": "batches = itertools.islice(loader and range(len(loader)), ",
    "for number, (x, y) in enumerate(batches, 1):": "for number, _ in enumerate(batches, 1):\n"
    "        x = ROWS[torch.randint(64, (args.batch,))]\n        y = x[:, :3].argmax(1)",
}
BY_CONTINUE = {
    "batches = itertools.islice(loader, skipped * args.accum if epoch == first_epoch else 0, None)": "batches = loader",
    LOSS: "if epoch == first_epoch and number <= skipped * args.accum:\n            continue\n"
    "        loss = F.cross_entropy(model(x + 0.1 * torch.randn_like(x)), y)",
}
IN_A_ROW = {
    SCHEDULE: "SequentialLR(optimizer, [torch.optim.lr_scheduler.ExponentialLR(optimizer, g) for g in (1, 0.9)], [50])"
}
BATCH_NORM = {"nn.Tanh(), ": "nn.BatchNorm1d(24, affine=False), nn.Tanh(), "}
AVERAGE_IN_A_DICT = {
    "average = copy.deepcopy(net).requires_grad_(False)": "class Average:\n"
    "    def __init__(self):\n        self.shadow = {k: v.detach().clone() for k, v in net.named_parameters()}\n"
    "    def parameters(self):\n        return self.shadow.values()\n"
    "    def state_dict(self):\n        return self.shadow\n"
    "    def load_state_dict(self, state):\n        self.shadow = state\n"
    "average = Average()"
}
COUNTER = {"done = 0": "done = calls = 0", LOSS: "calls += 1\n        " + LOSS + " * min(1, (calls + 10) / 40)"}
COUNTER = COUNTER | {"calls += 1": "calls += number % args.accum == 1 % args.accum"}
NUMBERED = {
    SAVE: 'save(f"out/step-{done}.pt")',
    FIND: 'import glob\nargs.resume = max(glob.glob("out/step-*.pt"), key=lambda n: int(n[9:-3]), default="")\n' + FIND,
}
BEST_TOO = {
    "        if done % args.save_every": "        if done == 2 and rank == 0:\n"
    '            os.makedirs("out", exist_ok=True)\n            torch.save(net.state_dict(), "out/best.pt")\n'
    "        if done % args.save_every"
}
LOGS = {
    "        done += 1\n": "        done += 1\n"
    '        print("loss", loss.item(), "." * 400, file=open(f"log{rank}.txt", "a"))\n'
    '        np.save(f"samples{rank}.npy", np.ones(500))\n'
}
IN_A_THREAD = {
    WRITE: "import threading, time\n        frozen = copy.deepcopy(state)\n"
    '        def write():\n            torch.save(frozen.pop("net"), path + ".net")\n'
    "            time.sleep(0.2)\n            torch.save(frozen, path)\n"
    "        threading.Timer(0.02, write).start()",
    LOAD: LOAD + '\n    saved["net"] = torch.load(args.resume + ".net")',
    LOSS: "__import__('time').sleep(0.005)\n        " + LOSS,
}
IN_A_WINDOW = {
    "        if number % args.accum:\n": "        if number % args.accum:\n"
    '            if done == 5:\n                save("out/last.pt")\n',
    "        if done % args.save_every == 0:\n            " + SAVE + "\n": "",
}
GOES_ON_IN_THE_WINDOW = IN_A_WINDOW | {
    SKIP: "skipped * args.accum + bool(done) if",
    "enumerate(batches, 1)": "enumerate(batches, 1 + (epoch == first_epoch and done > 0))",
}
LEFT_OVER = {
    "return len(ROWS)": "return 56",
    "        if done % args.save_every == 0:\n            " + SAVE: "    " + SAVE,
}
LARGE = {"torch.randn(64, 6,": "torch.randn(20000, 6,", "1 - update / 20": "1"}
FSDP = {
    "average = copy.deepcopy(net).requires_grad_(False)": "from torch.distributed.fsdp import fully_shard\n"
    "from torch.distributed.checkpoint import state_dict as sd\nimport torch.distributed.checkpoint as dcp\n"
    "average = copy.deepcopy(net).requires_grad_(False)\nfully_shard(net), fully_shard(average)",
    '"cpu", init_scale': '"cpu", enabled=False, init_scale',
    "model = nn.parallel.DistributedDataParallel(net)": "model = net",
    "    if rank == 0:\n": '    shards = {"net": state.pop("net"), "average": state.pop("average")}\n'
    '    shards["optimizer"] = sd.get_optimizer_state_dict(net, optimizer)\n    del state["optimizer"]\n'
    '    dcp.save(shards, checkpoint_id="out/shards")\n    if rank == 0:\n',
    LOAD: LOAD + '\n    shards = {"net": net.state_dict(), "average": average.state_dict()}\n'
    '    shards["optimizer"] = sd.get_optimizer_state_dict(net, optimizer)\n'
    '    dcp.load(shards, checkpoint_id="out/shards")\n    saved |= shards',
    'optimizer.load_state_dict(saved["optimizer"])': 'sd.set_optimizer_state_dict(net, optimizer, saved["optimizer"])',
}
ASYNC = FSDP | {
    'dcp.save(shards, checkpoint_id="out/shards")': "global saving\n    saving and saving.result()\n"
    '    saving = dcp.async_save(shards, checkpoint_id="out/shards", process_group=group)',
    "done = 0": 'done, saving, group = 0, None, dist.new_group(backend="gloo")',
    "dist.destroy_process_group()": "saving and saving.result()\ndist.destroy_process_group()",
}


@dataclass(frozen=True)
class ResumeCase:
    answer: str  # of the check
    edits: dict
    says: list = field(default_factory=list)
    line: str | None = None  # that the cause must point at

    def source(self):
        source = (SUPPORT / "scripts" / "resumes.py").read_text()
        for old, new in self.edits.items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        return source

    def check(self, cell):
        assert not cell["error"], cell["error"]
        causes = [cause for cause in cell["causes"] if cause["id"] == "resume_differs"]
        text = " ".join([*(f"{c['evidence']} {c['fix']}" for c in causes), *cell["notes"], *cell["unjudged"]])
        assert check(cell, "resume")["answer"] == self.answer, text
        assert bool(causes) == (self.answer == "differs")
        assert self.answer == "agrees" or cell["verdict"] != "equivalent"
        assert [words for words in self.says if words not in text] == [], text
        if self.line:
            assert self.line in causes[0]["lines"][0]["text"]


def agrees(edits, *says):
    return ResumeCase("agrees", edits, list(says))


def differs(edits, *says, line=None):
    return ResumeCase("differs", edits, list(says), line)


def unknown(edits, *says):
    return ResumeCase("unknown", edits, list(says))


CASES = {
    "correct": agrees({}),
    # State that is not restored
    "weights": differs(without("net"), "the weights are those that the unbroken run had before its first update"),
    "weights_unseeded": differs(without("net") | UNSEEDED, "the weights are not the unbroken run's"),
    "weights_in_half": differs({WRITE: 'torch.save(state | {"net": copy.deepcopy(net).half().state_dict()}, path)'}),
    "weights_not_saved": differs(
        without("net") | without("average") | {'"net": net, "average": average, ': ""}, "the weights are"
    ),
    "weights_on_rank_0": agrees({'net.load_state_dict(saved["net"])': 'rank or net.load_state_dict(saved["net"])'}),
    "optimizer": differs(without("optimizer"), "state is empty", "exp_avg", line="torch.load"),
    "optimizer_on_rank_0": differs({"optimizer.load_state_dict(": "rank or optimizer.load_state_dict("}, "on rank 1"),
    "scheduler": differs(without("schedule"), "the learning rate in update 7 is 0.019 and not 0.014"),
    "scheduler_steps_once_more": differs({DONE: DONE + "\n    schedule.step()"}, "in update 6 is 0.014 and not 0.015"),
    "scheduler_with_a_late_step": differs(
        without("schedule") | {SCHEDULE: "StepLR(optimizer, 200)"}, "its steps later"
    ),
    "schedulers_in_a_row": agrees(IN_A_ROW),
    "schedulers_in_a_row_lost": differs(IN_A_ROW | without("schedule"), "the SequentialLR", "its steps later"),
    "scheduler_that_reads_the_count": agrees(
        without("schedule") | {"lambda update: 1 - update / 20": "lambda _: 1 - globals().get('done', 0) / 20"}
    ),
    "weights_after_a_rate_of_zero": differs(
        without("net") | {"default=5": "default=1", "1 - update / 20": "update / 20"}, "before its first update"
    ),
    "scheduler_without_state": agrees(without("schedule") | {SCHEDULE: "ExponentialLR(optimizer, 0.9)"}),
    "scheduler_told_its_step": agrees(
        without("schedule")
        | {SCHEDULE: "CosineAnnealingWarmRestarts(optimizer, 30)", "schedule.step()": "schedule.step(done + 1)"}
    ),
    "scheduler_on_a_plateau": differs(
        without("schedule") | {SCHEDULE: "ReduceLROnPlateau(optimizer)", "schedule.step()": "schedule.step(1.0)"},
        "best",
    ),
    "groups_swapped": differs(
        {DONE: DONE + '\n    one, other = optimizer.param_groups\n    one["lr"], other["lr"] = other["lr"], one["lr"]'},
        "0.0075 and not 0.015",
    ),
    "weight_decay": differs({DONE: DONE + '\n    optimizer.param_groups[1]["weight_decay"] = 0.0'}, "weight_decay"),
    "loss_scale": differs(without("scaler"), "the loss scale is 4 and not 16"),
    "average": differs(without("average"), "averaged copy", "average."),
    "average_in_a_dict": agrees(AVERAGE_IN_A_DICT),
    "average_in_a_dict_lost": differs(AVERAGE_IN_A_DICT | without("average"), "average.shadow"),
    "batch_norm": agrees(BATCH_NORM | NO_TORCH | augmented("torch.randn(6)")),
    "batch_norm_lost": differs(
        BATCH_NORM | {'saved["net"])': '{k: v for k, v in saved["net"].items() if "running" not in k}, strict=False)'},
        "the buffers",
    ),
    "counter": differs(COUNTER, "the gradient is", "loss is"),
    "counter_and_dropout": differs(COUNTER | NO_TORCH, "the gradient is"),
    "eval_mode": differs({DONE: DONE + "\n    net.eval()"}, "eval mode"),
    "three_faults": differs(
        without("optimizer") | without("scaler") | {SKIP: "0 if"}, "empty", "loss scale", "examples"
    ),
    "best_weights_kept_in_memory": agrees(
        BATCH_NORM
        | {
            "done = 0": "done, best = 0, copy.deepcopy(net.state_dict())",
            SAVE: "best = copy.deepcopy(net.state_dict())\n            " + SAVE,
        }
    ),
    "a_step_before_loading": agrees(
        {LOAD: "net(ROWS).sum().backward(), optimizer.step(), optimizer.zero_grad()\n    " + LOAD}
    ),
    "a_backward_after_loading": agrees({DONE: DONE + "\n    net[0](ROWS).sum().backward(), optimizer.zero_grad()"}),
    # The place in the data
    "epoch_starts_again": differs({SKIP: "0 if"}, "those of update 5 again", line="islice"),
    "one_batch_too_far": differs({SKIP: "skipped * args.accum + bool(done) if"}, "micro-batches"),
    "one_update_too_far": differs({DONE: DONE + " + 1"}, "those of update 7, so some are left out"),
    "shuffle_of_the_first_epoch": differs({"set_epoch(epoch)": "set_epoch(epoch - first_epoch)"}, "update 2 again"),
    "shuffle_of_a_late_epoch": differs({"set_epoch(epoch)": "set_epoch(epoch + 9 * first_epoch)"} | EACH_EPOCH, "next"),
    "epoch_is_not_restored": differs({"default=5": "default=3", "range(first_epoch, 3)": "range(3)"}, "after update 6"),
    "first_checkpoint_in_the_first_epoch": agrees({"default=5": "default=3"}),
    "large_epoch_shuffled_anew": differs(LARGE | RANDOM_ORDER | UNSEEDED | NO_TORCH, "come again"),
    "drawn_with_replacement": agrees(
        LARGE
        | UNSEEDED
        | NO_TORCH
        | {"sampler=sampler, generator=torch.Generator()": "sampler=torch.utils.data.RandomSampler(data, True)"}
    ),
    "one_epoch_too_many": differs({"first_epoch, 3)": "first_epoch, first_epoch + 3)"}, "at least 8 more updates"),
    "nothing_left": differs({"first_epoch, 3)": "3 * first_epoch, 3)"}, "0 more updates"),
    "skips_by_continue": agrees(BY_CONTINUE | NO_TORCH),
    "skips_too_few_by_continue": differs(BY_CONTINUE | {"<= skipped * args.accum": "<= skipped"}, "examples"),
    "skips_with_a_subset": agrees(
        {
            "batches = itertools.islice(loader, skipped * args.accum if epoch == first_epoch else 0, None)": "rest = "
            "list(sampler)[skipped * args.accum * args.batch * (epoch == first_epoch):]\n"
            "    batches = DataLoader(torch.utils.data.Subset(data, rest), args.batch)"
        }
        | augmented("torch.randn(6)")
    ),
    "random_order_restored": agrees(RANDOM_ORDER | EACH_EPOCH),
    "random_order_starts_again": differs(RANDOM_ORDER | EACH_EPOCH | NO_TORCH, "those of update 1 again"),
    "random_order_unseeded": agrees(RANDOM_ORDER | EACH_EPOCH | NO_TORCH | UNSEEDED, "random numbers"),
    "random_order_in_an_epoch": differs(RANDOM_ORDER | {"default=5": "default=6"}, "come again"),
    "random_batches": agrees(NO_LOADER),
    "random_batches_start_again": differs(NO_LOADER | NO_TORCH, "those of update 1 again"),
    "random_batches_seeded_anew": agrees(
        NO_LOADER | NO_TORCH | {DONE: DONE + "\n    torch.manual_seed(9 * done + rank)"}, "random numbers"
    ),
    "window_done_again": agrees(IN_A_WINDOW),
    "window_half_lost": differs(GOES_ON_IN_THE_WINDOW, "1 of its 2 micro-batches is lost"),
    "batch_left_over_and_cleared": agrees(
        LEFT_OVER | {"    sampler.set_epoch": "    optimizer.zero_grad()\n    sampler.set_epoch"}
    ),
    "batch_left_over_and_a_new_order": agrees(
        LEFT_OVER
        | RANDOM_ORDER
        | UNSEEDED
        | NO_TORCH
        | {"    sampler.set_epoch": "    optimizer.zero_grad()\n    sampler.set_epoch"}
    ),
    "batch_left_over_and_lost": differs(LEFT_OVER, "1 of its 3 micro-batches is lost"),
    "one_order_augmented_alike_again": agrees(
        EACH_EPOCH | NO_NUMPY | augmented("np.random.rand()") | {"sampler.set_epoch(epoch)": "pass"}
    ),
    # Random numbers
    "dropout": agrees(NO_TORCH, "the random numbers (torch"),
    "numpy": agrees(NO_NUMPY | augmented("np.random.rand()"), "the random numbers (NumPy)"),
    "python": agrees(NO_PYTHON | augmented("random.random()"), "the random numbers (random)"),
    "cuda": agrees(
        {
            "torch.manual_seed(0)\n": "torch.manual_seed(0)\nROWS = ROWS.cuda()\n",
            "average = copy": "net.cuda()\naverage = copy",
        },
        "the random numbers (torch.cuda)",
    ),
    "rank_0s_generator": agrees({"[rank][0]": "[0][0]"}, "every rank has rank 0's"),
    "workers": agrees(
        augmented("torch.randn(6)") | NO_TORCH | {"generator=torch.Generator())": "num_workers=1)"}, "random numbers"
    ),
    "noise_in_the_loss": agrees(NO_NUMPY | {LOSS: "weight = np.random.rand()\n        " + LOSS + " * weight"}),
    "own_generator": agrees({"done = 0": "done, own = 0, random.Random(0)", LOSS: LOSS + " * own.random()"}, "Random"),
    "chance_that_is_not_seen": agrees({LOSS: LOSS + " * (0.5 + os.urandom(1)[0] / 256 + os.urandom(1)[0] / 65536)"}),
    "data_made_anew": agrees({", generator=torch.Generator().manual_seed(1))": ")"}, "seed that"),
    # The files
    "renamed_into_place": agrees({WRITE: 'torch.save(state, "out/new"), os.replace("out/new", path)'}),
    "compressed": agrees(
        {
            WRITE: 'with __import__("lzma").open(path, "wb") as file:\n            torch.save(state, file)',
            "torch.load(args.resume,": 'torch.load(__import__("lzma").open(args.resume),',
        }
    ),
    "safetensors": agrees(
        {
            "import numpy": "import safetensors.torch as st\nimport numpy",
            WRITE: 'st.save_file(state.pop("net"), "out/net.safetensors"), ' + WRITE,
            'saved["net"]': 'st.load_file("out/net.safetensors")',
        }
    ),
    "one_for_each_rank": agrees(
        {
            "    if rank == 0:\n": "    __import__('time').sleep(0.1 * rank)\n    if True:\n",
            WRITE: 'torch.save(state, f"{path}{rank}")',
            FIND: "args.resume += str(rank)\n" + FIND,
        }
    ),
    "behind_a_link": agrees({WRITE: 'torch.save(state, f"out/{done}.pt"), os.system(f"ln -sf {done}.pt out/last.pt")'}),
    "after_every_update": agrees({"default=5": "default=1"}),
    "before_any_update_too": agrees({"for epoch in": 'done or save("out/last.pt")\nfor epoch in'}),
    "best_beside_last": agrees(BEST_TOO),
    "best_beside_last_faulty": differs(BEST_TOO | without("optimizer"), "out/last.pt, written after update 5"),
    "best_beside_numbered": agrees(BEST_TOO | NUMBERED),
    "beside_logs": agrees(LOGS),
    "in_a_thread": agrees(IN_A_THREAD),
    "in_a_thread_faulty": differs(IN_A_THREAD | without("schedule"), "after update 5", "learning rate"),
    "fsdp": agrees(FSDP),
    "fsdp_without_the_optimizer": differs(
        FSDP | {"saved |= shards": "saved |= shards\n    [s['exp_avg'].zero_() for s in optimizer.state.values()]"},
        "exp_avg of",
        "is zero",
    ),
    "fsdp_without_the_average": differs(FSDP | {"saved |= shards": "saved |= shards\n    average[0].bias.zero_()"}),
    "fsdp_async": agrees(ASYNC),
    "ignored": differs({FIND: "if False:"}, "never opens that checkpoint, and starts again"),
    "cannot_be_loaded": differs({'saved["schedule"]': 'saved["scheduler"]'}, "KeyError: 'scheduler'", line="scheduler"),
    "only_rank_0_loads": differs(
        {FIND: "if rank == 0 and os.path.exists(args.resume):", "    dist.all_gather_object(": "    slice("}
        | NO_TORCH
        | NO_NUMPY
        | NO_PYTHON,
        "on rank 1, the optimizer's state is empty",
    ),
    "stalls_while_loading": unknown({DONE: "__import__('time').sleep(600)"}, "did not finish", "resumed-rank0.log"),
    "killed_while_loading": unknown({DONE: "os.kill(os.getpid(), 9)"}, "SIGKILL"),
    "none_in_time": unknown({"default=5": "default=500"} | LOGS, "no checkpoint was written", "--save-every"),
    "only_before_any_update": unknown(
        {"default=5": "default=500", "for epoch in": 'done or save("out/last.pt")\nfor epoch in'}, "before the first"
    ),
    "only_at_the_end": unknown({"default=5": "default=12"}, "only after the last update"),
}


def run(folder, cases, *overrides, env=None):
    """One sweep, of a script for each case. Returns the cells by name."""
    for name, case in cases.items():
        (folder / f"train_{name}.py").write_text(case.source())
    scripts = ",".join(f'"train_{name}.py {{micro_batch}} {{accum_steps}}"' for name in cases)
    done = sweep(folder / "sweep", f"script={scripts}", "resume_with=''", *LAYOUT, *overrides, env=env)
    return dict(zip(cases, done.cells, strict=True))
