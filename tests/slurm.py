"""A real Slurm with one node, on loopback, whose files all lie in one folder. It needs root."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

CONFIGURATION = """
ClusterName=cfjax
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MaxArraySize=1
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES MaxTime=10
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def running(folder: Path):
    """Gives the value of `SLURM_CONF` that leads Slurm's commands to it."""
    names = {"host": socket.gethostname().split(".")[0], "ports": [free_port(), free_port()]}
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, **names))
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    variables = {"SLURM_CONF": str(folder / "slurm.conf")}
    munge = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
    commands = [
        ["munged", "--foreground", "--force", f"--socket={folder}/munge", *munge],
        ["slurmctld", "-D"],
        ["slurmd", "-D", "-N", "localhost"],
    ]
    with contextlib.ExitStack() as stack:
        for command in commands:
            daemon = stack.enter_context(subprocess.Popen(command, env=os.environ | variables))
            stack.callback(daemon.terminate)
            time.sleep(1)
            assert daemon.poll() is None, f"{command[0]} did not start"
        yield variables["SLURM_CONF"]
