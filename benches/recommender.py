"""Time examples/recommender.rs under the planner's choice and the plain plans, in turn.

Build it first: cargo build --release --bins --example recommender
"""

import argparse
import re
import sys
from pathlib import Path
from statistics import median

from jobs import ROOT, launch, output_of

PLANS = ["auto", "data", "fsdp", "tensor"]


def run(args: argparse.Namespace, plan: str) -> tuple[str, float]:
    """The last loss, and the milliseconds of the median step."""
    program = str(args.bin / "examples/recommender")
    output, _ = output_of([*launch(args.bin, args.ranks), program, plan])
    found = re.search(r"loss (\S+)  median step ([\d.]+)(m?s)", output)
    if not found:
        sys.exit(f"{program} printed no time: {output}")
    return found[1], float(found[2]) * (1 if found[3] == "ms" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=int, default=2)
    add("--rounds", type=int, default=5)
    add("--bin", type=Path, default=ROOT / "target/release", help="where launch is")
    args = parser.parse_args()

    rounds = [{plan: run(args, plan) for plan in PLANS} for _ in range(args.rounds)]
    print("plan    loss    ms (range)")
    for plan in PLANS:
        losses, times = zip(*(one[plan] for one in rounds), strict=True)
        spread = f"{median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
        print(f"{plan:6}  {losses[0]}  {spread}")


if __name__ == "__main__":
    main()
