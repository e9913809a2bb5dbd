"""A real two-node Slurm on loopback, with no accounting, and so no sacct. Its CPUs and GPUs are only declared."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from driving import wait_for

NODES = ["left", "right"]  # As at many sites, these are no host names.
SIZE = "CPUs=8 RealMemory=40000 Gres=gpu:4"
SEARCH = os.environ["PATH"] + ":/usr/sbin"


def unavailable():
    if os.geteuid() != 0:
        return "starting a Slurm cluster needs root"
    if missing := [name for name in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(name, path=SEARCH)]:
        return f"{missing[0]} is not installed (Debian: munge slurmctld slurmd slurm-client)"
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        return "Slurm listens at the host name's address, which is not 127.0.0.1"
    return None


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _configure(home):
    controller, *ports = _free_ports(1 + len(NODES))
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": controller,
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SlurmUser": "root",
        "AuthInfo": f"socket={home}/munge.socket,cred_expire=5",  # A requeued job waits this long.
        "StateSaveLocation": home,
        "SlurmdSpoolDir": f"{home}/spool-%n",
        "SlurmctldPidFile": f"{home}/controller.pid",
        "SlurmdPidFile": f"{home}/%n.pid",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "GresTypes": "gpu",
        "ReturnToService": 2,
        "KillWait": 5,
        "MaxArraySize": 3,
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for node, port in zip(NODES, ports, strict=True):
        lines.append(f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} {SIZE}")
    lines += ["PartitionName=main Nodes=ALL Default=YES", "PartitionName=closed Nodes=ALL State=DOWN"]
    (home / "slurm.conf").write_text("\n".join(lines) + "\n")
    for gpu in range(4):
        (home / f"gpu{gpu}").symlink_to("/dev/null")
    (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-3]\n")
    (home / "munge.key").write_bytes(os.urandom(128))
    (home / "munge.key").chmod(0o600)


class Cluster:
    def __init__(self, home):
        self.env = {"SLURM_CONF": str(home / "slurm.conf")}

    def run(self, *command):
        return subprocess.run(command, env=os.environ | self.env, capture_output=True, text=True, check=False).stdout

    def queue(self):
        return self.run("squeue", "--noheader", "--format=%i").split()

    def clear(self):
        self.run("scancel", "--user=root")
        wait_for(lambda: not self.queue(), 60)

    def jobs(self, name):
        """What Slurm knows of each job, ended ones too, whose name holds `name`."""
        lines = [line for line in self.run("scontrol", "--oneliner", "show", "job").splitlines() if name in line]
        return [dict(word.split("=", 1) for word in line.split() if "=" in word) for line in lines]


@contextlib.contextmanager
def running():
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as name,
        contextlib.ExitStack() as daemons,
    ):  # A socket's path is short.
        home, cluster = Path(name), Cluster(Path(name))
        _configure(home)

        def start(program, *arguments):
            log = daemons.enter_context(open(home / "daemons.log", "a"))
            command = [shutil.which(program, path=SEARCH), *arguments]
            process = subprocess.Popen(command, env=os.environ | cluster.env, stdout=log, stderr=log)
            daemons.callback(process.wait)
            daemons.callback(process.terminate)

        files = (
            f"--{option}={home}/munge.{end}"
            for option, end in (("socket", "socket"), ("key-file", "key"), ("pid-file", "pid"), ("seed-file", "seed"))
        )
        start("munged", "--foreground", "--force", *files)
        wait_for((home / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_for(
            lambda: cluster.run("sinfo", "-h", "-N", "-p", "main", "-o", "%T").split() == ["idle"] * len(NODES), 60
        )
        try:
            yield cluster
        finally:
            cluster.clear()


@contextlib.contextmanager
def networks():
    """A network namespace for each node, joined by one cable. Yields the start of their names, or None if it cannot."""
    name = f"sweepgrad{os.getpid()}-"

    def ip(line):
        subprocess.run([shutil.which("ip", path=SEARCH) or "ip", *line.split()], check=True, capture_output=True)

    with contextlib.ExitStack() as made:
        try:
            for node in range(2):
                ip(f"netns add {name}{node}")
                made.callback(ip, f"netns delete {name}{node}")
            ip(f"-n {name}0 link add cable type veth peer name cable netns {name}1")
            for node in range(2):
                ip(f"-n {name}{node} address add 192.0.2.{node + 1}/24 dev cable")
                for device in ("lo", "cable"):
                    ip(f"-n {name}{node} link set {device} up")
        except (OSError, subprocess.CalledProcessError):
            name = None
        yield name
