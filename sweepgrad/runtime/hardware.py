"""Which GPUs a rank can really use. To see one is not enough: the driver may be too old for torch, or torch too new."""

import contextlib
import multiprocessing
import os
import socket
import zlib
from collections.abc import Callable
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from sweepgrad.errors import TaskError
from sweepgrad.folder import provenance
from sweepgrad.folder.files import read_json, write_json
from sweepgrad.folder.round import Round, Survey
from sweepgrad.folder.store import locked

BUILDS = "from pytorch.org."
AS_FREE = 0.98  # A GPU with this share of the first one's free memory holds the same cells.
OLDEST_FOR_CUDA_13 = (7, 5)  # compute capability
LONGEST_GIST = 200  # characters


def choose(device: str, ranks: int, round: Round) -> Survey:
    """The GPUs for this node's `ranks`. Call it before anything has started CUDA, which it leaves unstarted."""
    found = Survey() if device == "cpu" else _survey(ranks, round)
    if found.problem and (device == "cuda" or os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS")):
        asked = "device=cuda" if device == "cuda" else "Slurm gave this job GPUs"
        raise TaskError(
            f"{asked}, but no GPU can be used on {socket.gethostname()}. {found.problem} For CPUs, use device=cpu."
        )
    if not found.names:  # Adam's step, for one, would ask a GPU that it can see whether it is capturing a graph.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    rank, local_rank = (int(os.environ[name]) for name in ("RANK", "LOCAL_RANK"))
    versions = {"torch": str(torch.__version__), "cuda": torch.version.cuda if found.names else None}
    uuids = read_json(_file(ranks, round, ".uuids")) if found.names else None
    own = uuids[str(local_rank % len(uuids))] if uuids else None
    provenance.note_rank(round, rank, versions, found.names[:ranks], own)
    return found


def _survey(ranks: int, round: Round) -> Survey:
    """One rank of a node makes it, once in a job."""
    if not (torch.version.cuda or torch.version.hip):
        problem = f"torch {torch.__version__} is a build for CPUs only."
        has_one = os.path.exists("/dev/nvidia0")
        found = Survey([], f"{problem} Install one for CUDA {BUILDS}" if has_one else problem, unused=has_one)
        write_json(round.survey_file("cpu"), asdict(found), durable=False)
        return found
    file = _file(ranks, round, ".json")
    with locked(_file(ranks, round, ".lock")):
        if kept := read_json(file):
            return Survey(**kept)
        found = _in_a_child(lambda: _try_the_gpus(ranks, _file(ranks, round, ".uuids")))
        write_json(file, asdict(found), durable=False)
    return found


def _file(ranks: int, round: Round, suffix: str) -> Path:
    view = f"{socket.gethostname()} {ranks} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
    return round.survey_file(f"{zlib.crc32(view.encode()):x}").with_suffix(suffix)


def _in_a_child(look: Callable[[], Survey]) -> Survey:
    """A process that has started CUDA can neither hide its GPUs any more, nor fork."""

    def send(pipe: Connection) -> None:
        pipe.send(look())

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=send, args=(sender,))
    child.start()
    sender.close()
    try:
        found: Survey = receiver.recv()
    except EOFError:
        found = Survey([], "Starting CUDA crashed the process. Check the driver with nvidia-smi.", unused=True)
    child.join()
    return found


def _try_the_gpus(ranks: int, uuids_file: Path) -> Survey:
    """It notes their UUIDs, since nvidia-smi may number them otherwise than CUDA does."""
    seen = torch.cuda.device_count()  # This asks NVML, which answers even where CUDA cannot start.
    if not seen:
        shown = os.environ.get("CUDA_VISIBLE_DEVICES")
        return Survey([], "torch sees no GPU." if shown is None else f"CUDA_VISIBLE_DEVICES={shown} leaves no GPU.")
    build = f"torch {torch.__version__}"
    try:
        torch.cuda.init()
    except Exception as error:
        fix = "Check the driver with nvidia-smi."
        if "too old" in str(error) or "insufficient" in str(error):
            fix = (
                f"{build} needs a driver for CUDA {torch.version.cuda}. Update the driver, or install a build of torch "
                f"for the CUDA version that nvidia-smi shows, {BUILDS}"
            )
        return Survey([], f"CUDA does not start ({_gist(error)}). {fix}", unused=True)
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    for index, name in enumerate(names[:ranks]):
        try:
            _run_a_kernel(index)
        except Exception as error:
            fix = "Free that GPU, or leave it out with CUDA_VISIBLE_DEVICES."
            if "no kernel image" in str(error) or "ARCH_MISMATCH" in str(error):
                fix = f"{build} is built for {' '.join(torch.cuda.get_arch_list())}. {_build_for(index)} {BUILDS}"
            return Survey([], f"The {name} (cuda:{index}) runs no kernel ({_gist(error)}). {fix}", unused=True)
    uuids = {str(index): str(torch.cuda.get_device_properties(index).uuid) for index in range(len(names))}
    write_json(uuids_file, uuids, durable=False)
    return Survey(names)


def _run_a_kernel(index: int) -> None:
    ones = torch.ones(2, 2, device=torch.device("cuda", index))
    (ones @ ones).sum().item()


def interchangeable() -> list[int] | None:
    """The GPUs on which a cell gets what it would on the first. None if there is no GPU. It starts CUDA."""
    if not torch.cuda.device_count():
        return None
    found = {}
    for index in range(torch.cuda.device_count()):
        with contextlib.suppress(Exception):  # A cell that needs this GPU will say what is wrong with it.
            _run_a_kernel(index)
            found[index] = torch.cuda.get_device_name(index), torch.cuda.mem_get_info(index)[0]
    if 0 not in found:
        return []
    model, room = found[0]
    return [index for index, (name, free) in found.items() if name == model and free >= AS_FREE * room]


def _build_for(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    build = (
        "of torch 2.14 or older for CUDA 12.6 (cu126)" if (major, minor) < OLDEST_FOR_CUDA_13 else "for a newer CUDA"
    )
    return f"This card is sm_{major}{minor}, so install a build {build}"


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:LONGEST_GIST]


def card(device: torch.device) -> str:
    """What NCCL tells GPUs apart by. Two MIG slices of one card have UUIDs of their own, and one place on the bus."""
    properties = torch.cuda.get_device_properties(device)
    place = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]  # since torch 2.8
    return f"{socket.gethostname()} {properties.uuid if None in place else place}"
