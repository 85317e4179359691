"""Time the planner's choice and the plain plans, each beside its prediction.

The plans take turns in every round, so that all meet the same load on the machine.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PLANS = ["auto", "data", "data --eager", "fsdp", "tensor", "pipeline"]


def job(args: argparse.Namespace, plan: str) -> list[str]:
    options = f"--batch {args.batch} --seq {args.seq} --dropout 0 --parallel {plan}"
    return ["--model", args.model, *options.split()]


def train(args: argparse.Namespace, plan: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        command = [str(args.bin / "launch"), "--nproc", str(args.ranks)]
        command += ["oarlock", "train", *job(args, plan), "--data", args.data]
        command += ["--steps", str(args.steps), "--metrics", str(metrics)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line) for line in metrics.read_text().splitlines()]


def predict(args: argparse.Namespace, plan: str) -> dict[str, Any]:
    command = [str(args.bin / "oarlock"), "plan", *job(args, plan.split()[0])]
    command += ["--ranks", str(args.ranks), "--json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", required=True, metavar="DIR_OR_HUB_ID")
    add("--data", required=True)
    add("--batch", required=True, type=int)
    add("--seq", required=True, type=int)
    add("--ranks", type=int, default=2)
    add("--steps", type=int, default=10, help="of which the first is not timed")
    add("--rounds", type=int, default=5)
    add("--bin", type=Path, default=ROOT / "target/release", help="where launch is")
    args = parser.parse_args()

    rounds = [{plan: train(args, plan) for plan in PLANS} for _ in range(args.rounds)]
    print("plan          ms (range)         predicted  MiB   predicted  received")
    for plan in PLANS:
        runs, guess = [one[plan] for one in rounds], predict(args, plan)
        times = [1e3 * median(step["seconds"] for step in run[1:]) for run in runs]
        spread = f"{median(times):.0f} ({min(times):.0f} to {max(times):.0f})"
        peak = max(run[-1]["peak_rss_bytes"] for run in runs) / 2**20
        received = f"{runs[0][-1]['comm_bytes']} (predicted {guess['comm_bytes']})"
        print(
            f"{plan:12}  {spread:19}  {1e3 * guess['step_seconds']:7.0f}  {peak:4.0f}"
            f"  {guess['peak_bytes'] / 2**20:9.0f}  {received}"
        )


if __name__ == "__main__":
    main()
