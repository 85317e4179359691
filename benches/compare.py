"""Run one job in Oarlock and in PyTorch, and compare them.

`losses` checks every layout against PyTorch on one process. `speed` times each
parallel mode against the same mode of PyTorch, in interleaved rounds.
`generate` checks greedy and beam search against transformers, token for token.
Run it with a Python that has torch, safetensors and transformers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MODES = ["data", "fsdp", "tensor"]
LOSS_TOLERANCE = 5e-4
NORM_TOLERANCE = 5e-3
# The optimizer of peers/train_torch.py, in the options of `oarlock train`.
AS_THE_PEER = (
    "--no-shuffle --lr 1e-4 --schedule constant --warmup 0 --betas 0.9,0.999 "
    "--weight-decay 0 --clip 0 --dropout 0"
)
PROMPTS = [
    "The capital of France is",
    "Zoë said, “naïve café",
    # GPT-2 soon ends the text after the first two of these, and SmolLM2 after the rest.
    "Follow us on Twitter and like us on",
    "I hope this helps. Let me know if you have any",
    'if __name__ == "__main__":\n    main',
    "Keep exploring, and who knows what you will discover next? Happy",
]

Steps = list[dict[str, Any]]


def output_of(command: list[str]) -> str:
    result = subprocess.run(
        command,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        check=False,
        text=True,
    )
    if result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


def run(command: list[str], args: argparse.Namespace) -> Steps:
    job = ["--model", args.model, "--data", args.data, "--steps", str(args.steps)]
    job += ["--batch", str(args.batch), "--seq", str(args.seq)]
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        output_of([*command, *job, "--metrics", str(metrics)])
        return [json.loads(line) for line in metrics.read_text().splitlines()]


def oarlock(args: argparse.Namespace, backend: str, ranks: int, layout: str) -> Steps:
    launch = [str(args.bin / "launch"), "--nproc", str(ranks), "--backend", backend]
    option = "--mesh" if "=" in layout else "--parallel"
    options = [option, layout, *AS_THE_PEER.split()]
    return run([*launch, "oarlock", "train", *options], args)


def pytorch(args: argparse.Namespace, ranks: int, mode: str) -> Steps:
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
        command += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
    threads = max(1, (os.cpu_count() or 1) // ranks)
    command += [str(ROOT / "benches/peers/train_torch.py"), "--parallel", mode]
    return run([*command, "--threads", str(threads)], args)


def losses(args: argparse.Namespace) -> None:
    reference = pytorch(args, 1, "none")
    modes = [*MODES, "pipeline", "auto"]
    layouts = [(ranks, mode) for ranks in (1, 2, 3) for mode in modes]
    layouts += [(4, "data=2,tensor=2"), (4, "data=2,pipeline=2")]
    failed = False
    print("backend  ranks  layout            loss error  norm error  peak MiB")
    for backend in args.backends:
        for ranks, layout in layouts:
            steps = oarlock(args, backend, ranks, layout)
            pairs = list(zip(steps, reference, strict=True))
            loss = [abs(a["loss"] - b["loss"]) for a, b in pairs]
            norm = [abs(a["grad_norm"] / b["grad_norm"] - 1) for a, b in pairs]
            good = all(error <= LOSS_TOLERANCE for error in loss)
            good &= all(error <= NORM_TOLERANCE for error in norm)
            failed |= not good
            print(
                f"{backend:7}  {ranks:5}  {layout:16}  {max(loss):10.1e}  "
                f"{max(norm):10.2%}  {peak_mib(steps):8.0f}",
                "" if good else "FAILED",
                flush=True,
            )
    sys.exit(failed)


def speed(args: argparse.Namespace) -> None:
    print("mode    Oarlock  PyTorch  ratio  lowest  highest  peak MiB")
    for mode in MODES:
        ours, theirs, peak = [], [], 0.0
        for _ in range(args.rounds):
            steps = oarlock(args, args.backends[0], args.ranks, mode)
            ours.append(tokens_per_second(steps))
            theirs.append(tokens_per_second(pytorch(args, args.ranks, mode)))
            peak = max(peak, peak_mib(steps))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{mode:6}  {median(ours):7.0f}  {median(theirs):7.0f}  "
            f"{median(ratios):5.2f}  {min(ratios):6.2f}  {max(ratios):7.2f}  "
            f"{peak:8.0f}",
            flush=True,
        )


def generate(args: argparse.Namespace) -> None:
    job = ["--model", args.model, "--max-new-tokens", str(args.max_new_tokens)]
    peer = [sys.executable, str(ROOT / "benches/peers/generate_transformers.py"), *job]
    lines = output_of([*peer, "--beams", *map(str, args.beams), "--", *args.prompts])
    failed = False
    print("ranks  beams  tokens  ended  log-prob error  prompt")
    for want in map(json.loads, lines.splitlines()):
        for ranks in args.ranks:
            command = [str(args.bin / "launch"), "--nproc", str(ranks), "oarlock"]
            command += ["generate", *job, "--json", "--device", args.device]
            command += ["--beams", str(want["beams"]), "--prompt", want["prompt"]]
            got = json.loads(output_of(command))
            good = all(got[key] == want[key] for key in ("prompt_tokens", "tokens"))
            failed |= not good
            pairs = zip(
                got["log_probabilities"], want["log_probabilities"], strict=False
            )
            print(
                f"{ranks:5}  {want['beams']:5}  {len(want['tokens']):6}  "
                f"{'yes' if want['ended'] else 'no':5}  "
                f"{max(abs(a - b) for a, b in pairs):14.1e}  {want['prompt'][:30]!r}",
                "" if good else f"FAILED: {got['tokens']}, not {want['tokens']}",
                flush=True,
            )
    sys.exit(failed)


def tokens_per_second(steps: Steps) -> float:
    """The median, without the two steps in which memory is first touched."""
    return float(median(step["tokens_per_s"] for step in steps[2:]))


def peak_mib(steps: Steps) -> float:
    return float(steps[-1]["peak_rss_bytes"]) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="what", required=True)
    for name in ("losses", "speed", "generate"):
        add = commands.add_parser(name).add_argument
        add("--model", required=True, metavar="DIR_OR_HUB_ID")
        add("--bin", type=Path, default=ROOT / "target/release", help="where launch is")
        if name == "generate":
            add("--prompts", nargs="+", default=PROMPTS)
            add("--max-new-tokens", type=int, default=30)
            add("--beams", type=int, nargs="+", default=[1, 4])
            add("--ranks", type=int, nargs="+", default=[1, 2])
            add("--device", choices=["cpu", "cuda"], default="cpu")
            continue
        add("--data", required=True, help="raw little-endian u16 tokens")
        add("--batch", required=True, type=int)
        add("--seq", required=True, type=int)
        add("--steps", type=int, default=10)
        add("--backends", nargs="+", choices=["shm", "mpi"], default=["shm"])
        add("--ranks", type=int, default=2, help="for speed")
        add("--rounds", type=int, default=5, help="for speed")
    args = parser.parse_args()
    if args.what == "speed" and args.steps < 3:
        parser.error("speed needs at least 3 steps")
    {"losses": losses, "speed": speed, "generate": generate}[args.what](args)


if __name__ == "__main__":
    main()
