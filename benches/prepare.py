"""Builds Oarlock, installs the peers, and makes the benchmarks' models and data."""

import argparse
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from jobs import PEERS, ROOT, Job, output_of

PACKAGES = ["torch", "transformers", "safetensors", "peft", "jax", "optax"]
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
RANKS = 2


@dataclass(frozen=True)
class Bench:
    binaries: Path
    python: str
    folder: Path
    backends: list[str]
    rounds: int

    def job(self, model: str, batch: int, seq: int, steps: int) -> Job:
        """A model of make_model.py reads bytes, and one of the Hub its own tokens."""
        tokenizer = model if "/" in model else "bytes"
        data = self.folder / f"{Path(tokenizer).name}.bin"
        if not data.exists():
            self.script(
                "tokenize_text.py", self.corpus(), data, "--tokenizer", tokenizer
            )
        if tokenizer == "bytes":
            if not (self.folder / model).exists():
                self.script("make_model.py", model, self.folder / model)
            model = str(self.folder / model)
        return Job(model, str(data), batch, seq, steps)

    def corpus(self) -> Path:
        """Speed does not depend on the text, so the project's own serves."""
        sources = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("src/**/*.rs")])
        corpus = self.folder / "corpus.txt"
        corpus.write_bytes(b"".join(path.read_bytes() for path in sources))
        return corpus

    def flops_per_token(self, job: Job) -> int:
        return int(self.script("count_flops.py", job.model, job.seq))

    def script(self, name: str, *arguments: object) -> str:
        return output_of([self.python, str(PEERS / name), *map(str, arguments)])[0]


def parser_of(description: str | None, rounds: int = 5) -> argparse.ArgumentParser:
    """With the options that `prepare` reads."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--rounds", type=int, default=rounds)
    add("--python", help="one that has the peers already")
    add("--bin", type=Path, help="a release build, made as prepare.py makes it")
    return parser


def prepare(args: argparse.Namespace) -> Bench:
    """From here on, this process and its children have two cores."""
    cores = sorted(os.sched_getaffinity(0))
    if args.rounds < 1 or len(cores) < RANKS:
        sys.exit(f"it takes at least one round, and {RANKS} cores")
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
    folder, binaries = target / "bench", (args.bin or target / "release").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    backends = ["shm", "mpi"] if shutil.which("mpicc") else ["shm"]
    if "mpi" not in backends:
        print("MPI is skipped: mpicc is not installed", file=sys.stderr)
    if not args.bin:
        build(with_mpi="mpi" in backends)
    python = args.python or install_peers(folder)
    os.sched_setaffinity(0, cores[:RANKS])
    print(versions(python), flush=True)
    return Bench(binaries, python, folder, backends, args.rounds)


def build(with_mpi: bool) -> None:
    command = "cargo build --release --locked -p oarlock -p oarlock-python --lib --bins"
    command += " --example speed --example recommender"
    command += " --features oarlock/mpi" if with_mpi else ""
    subprocess.run(command.split(), cwd=ROOT, check=True)


def install_peers(folder: Path) -> str:
    python = str(folder / "peers/bin/python")
    if not Path(python).exists():
        subprocess.run([sys.executable, "-m", "venv", folder / "peers"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    return python


def versions(python: str) -> str:
    listed = output_of([python, "-m", "pip", "freeze"])[0].split()
    return ", ".join(it for it in listed if it.split("==")[0] in PACKAGES)
