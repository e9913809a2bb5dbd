"""How long the audit of a pasted command takes, against one plain launch of it.

python benchmarks/audit.py [trainer] [faulty] [bf16] [lora] [small] [large] [against] [seven_billion]

`lora` needs peft. It and `large` download a model from the Hugging Face Hub.
"""

import shlex
import statistics
import subprocess
import sys
from pathlib import Path

from timing import HERE, SWEEPGRAD, Timed, cells, python, run_parts

PAIRS = 3
LAUNCH = ["--nproc_per_node=2", "--master_addr=127.0.0.1"]
TRAINER = [str(HERE / "trainer_script.py"), "--batch", "4", "--accum", "2"]


def launch(folder: Path, script: list[str]) -> Timed:
    """Now and then gloo aborts a rank while its Python exits. That launch is made again."""
    try:
        return python("-m", "torch.distributed.run", *LAUNCH, *script, cwd=folder)
    except SystemExit as failure:
        if "terminate called without an active exception" not in str(failure):
            raise
        return launch(folder, script)


def compare(folder: Path, script: list[str], verdict: str) -> None:
    ratios = []
    for pair in range(PAIRS):
        plain = launch(folder, script)
        audit = python(*SWEEPGRAD, "audit", "--dir", f"sweep{pair}", "torchrun", *LAUNCH, *script, cwd=folder)
        (cell,) = cells(folder / f"sweep{pair}")
        if cell["verdict"] != verdict:
            sys.exit(f"{audit.output}\nThe verdict should have been {verdict}.")
        ratios.append(audit.seconds / plain.seconds)
        print(f"torchrun {plain.seconds:.1f} s, audit {audit.seconds:.1f} s: {ratios[-1]:.2f}", flush=True)
    print(f"median {statistics.median(ratios):.2f}")


def download(model: str) -> None:
    """So that neither side is timed with it."""
    code = (
        f"import transformers as t; t.AutoTokenizer.from_pretrained({model!r}); t.AutoModel.from_pretrained({model!r})"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def trainer(folder: Path) -> None:
    """A small GPT-2 under the Trainer"""
    compare(folder, TRAINER, "equivalent")


def faulty(folder: Path) -> None:
    """The same, with a mean of means for its loss"""
    compare(folder, [*TRAINER, "--faulty"], "differs")


def bf16(folder: Path) -> None:
    """The same, correct and in bf16"""
    compare(folder, [*TRAINER, "--bf16"], "equivalent")


def lora(folder: Path) -> None:
    """LoRA on distilgpt2"""
    download("distilbert/distilgpt2")
    compare(folder, [str(HERE / "lora_script.py"), "--batch", "2", "--accum", "2"], "equivalent")


def small(folder: Path) -> None:
    """A loop that imports only torch"""
    script = HERE.parent / "examples" / "loops" / "accumulate_and_clip.py"
    compare(folder, [str(script), "--micro-batch", "8", "--accum-steps", "4"], "equivalent")


def large(folder: Path) -> None:
    """All of DistilBERT, fine-tuned with Accelerate"""
    download("distilbert/distilbert-base-uncased")
    compare(folder, [str(HERE / "classifier_script.py"), "--batch", "4", "--accum", "2"], "equivalent")


def seven_billion(folder: Path) -> None:
    """A small copy of a fine-tune for 8 GPUs, correct and with a fault"""
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text('{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}')
    for flags, verdict in (([], "equivalent"), (["--faulty"], "differs")):
        command = ["torchrun", "--nproc_per_node=8", str(HERE / "tuning_script.py"), *flags]
        audit = python(*SWEEPGRAD, "audit", "--dir", verdict, *command, cwd=folder, memory=True)
        if [cell["verdict"] for cell in cells(folder / verdict)] != [verdict]:
            sys.exit(f"{audit.output}\nThe verdict should have been {verdict}.")
        print(f"{verdict}: {audit.seconds:.0f} s, {audit.machine_mib / 1024:.1f} GiB", flush=True)


def against(folder: Path) -> None:
    """A port held against its Trainer script, and a DDP loop against itself: each against the plain audit"""
    port = HERE.parent / "examples" / "port"
    loop = [
        str(HERE.parent / "examples" / "loops" / "accumulate_and_clip.py"),
        "--micro-batch",
        "8",
        "--accum-steps",
        "4",
    ]
    for old, new in (
        ([str(port / "with_trainer.py")], [str(port / "with_accelerate.py")]),
        (["torchrun", *LAUNCH, *loop], loop),
    ):
        ratios = []
        for pair in range(PAIRS):
            plain, both = (
                python(
                    *SWEEPGRAD,
                    "audit",
                    f"--dir={Path(new[0]).stem}{pair}-{len(more)}",
                    *more,
                    "torchrun",
                    *LAUNCH,
                    *new,
                    cwd=folder,
                )
                for more in ([], ["--against", shlex.join(old)])
            )
            ratios.append(both.seconds / plain.seconds)
            print(f"audit {plain.seconds:.1f} s, with --against {both.seconds:.1f} s: {ratios[-1]:.2f}", flush=True)
        print(f"median {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    run_parts(__doc__, trainer, faulty, bf16, lora, small, large, against, seven_billion)
