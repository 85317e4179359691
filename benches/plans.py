"""Time the planner's choice and the plain plans, each beside its prediction.

The plans take turns in every round, so that all meet the same load on the machine.
"""

import argparse
import json
from pathlib import Path
from statistics import median
from typing import Any

from jobs import ROOT, Job, oarlock, output_of, train

PLANS = ["auto", "data", "data --eager", "fsdp", "tensor", "pipeline"]


def predict(args: argparse.Namespace, plan: str) -> dict[str, Any]:
    command = [str(args.bin / "oarlock"), "plan", "--json", "--model", args.model]
    options = f"--batch {args.batch} --seq {args.seq} --ranks {args.ranks} --dropout 0"
    command += [*options.split(), "--parallel", plan.split()[0]]
    return dict(json.loads(output_of(command)[0]))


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

    job = Job(args.model, args.data, args.batch, args.seq, args.steps)
    commands = {plan: oarlock(args.bin, args.ranks, plan) for plan in PLANS}
    rounds = [
        {plan: train(commands[plan], job).steps for plan in PLANS}
        for _ in range(args.rounds)
    ]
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
