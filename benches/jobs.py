"""One training job, as a command of Oarlock, PyTorch or JAX, and what it reports."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PEERS = ROOT / "benches/peers"
# The optimizer of peers/train_torch.py, in the options of `oarlock train`.
AS_THE_PEER = (
    "--no-shuffle --lr 1e-4 --schedule constant --warmup 0 --betas 0.9,0.999 "
    "--weight-decay 0 --clip 0 --dropout 0"
)
WARM_UPS = 2
# Now and then, a thread of gloo outlives a PyTorch process that has done its work.
ABORTED_AT_EXIT = "terminate called without an active exception"

Command = list[str]


@dataclass(frozen=True)
class Job:
    model: str
    data: str
    batch: int
    seq: int
    steps: int

    def options(self) -> Command:
        return [f"--{name}={value}" for name, value in vars(self).items()]


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, Any]]
    seconds_to_first_step: float

    @property
    def tokens_per_second(self) -> float:
        """The median, without the first steps, which compile and touch memory."""
        return float(median(step["tokens_per_s"] for step in self.steps[WARM_UPS:]))

    @property
    def peak_mib(self) -> float:
        return float(self.steps[-1]["peak_rss_bytes"]) / 2**20


def launch(binaries: Path, ranks: int, backend: str = "shm") -> Command:
    return [str(binaries / "launch"), "--nproc", str(ranks), "--backend", backend]


def oarlock(
    binaries: Path, ranks: int, layout: str, backend: str = "shm", threads: int = 0
) -> Command:
    option = "--mesh" if "=" in layout else "--parallel"
    options = [option, *layout.split(), *AS_THE_PEER.split()]
    command = launch(binaries, ranks, backend)
    command += ["--threads", str(threads)] if threads else []
    return [*command, "oarlock", "train", *options]


def peer(python: str, ranks: int, script: str, *options: str) -> Command:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    torchrun += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    return [python, *(torchrun if ranks > 1 else []), str(PEERS / script), *options]


def pytorch(python: str, ranks: int, mode: str, *options: str) -> Command:
    threads = max(1, len(os.sched_getaffinity(0)) // ranks)
    options = ("--parallel", mode, "--threads", str(threads), *options)
    return peer(python, ranks, "train_torch.py", *options)


def output_of(
    command: Command, first_line_of: Path | None = None, retries: int = 3
) -> tuple[str, float]:
    """What it prints, and the seconds until that file had a line, or else the end."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=out, stderr=errors)
        while first_line_of and not first_line_of.stat().st_size:
            if process.poll() is not None:
                break
            time.sleep(0.005)
        if not first_line_of:
            process.wait()
        seconds = time.perf_counter() - start
        failed = process.wait()
        out.seek(0)
        errors.seek(0)
        if not failed:
            return out.read(), seconds
        report = f"{' '.join(command)} failed:\n{errors.read()}"
    if not (retries and ABORTED_AT_EXIT in report):
        sys.exit(report)
    print("PyTorch aborted as it exited, and runs again", file=sys.stderr)
    if first_line_of:
        first_line_of.write_bytes(b"")
    return output_of(command, first_line_of, retries - 1)


def train(command: Command, job: Job) -> Run:
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        metrics = Path(file.name)
        _, seconds = output_of(
            [*command, *job.options(), "--metrics", file.name], metrics
        )
        lines = metrics.read_text().splitlines()
    return Run([json.loads(line) for line in lines], seconds)
