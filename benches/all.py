#!/usr/bin/env python3
"""Run every comparison of speed on two cores, and print the tables.

It builds Oarlock and installs the peers once. Each part is also a script of its own.
"""

import os
import subprocess
import sys

from jobs import ROOT
from prepare import parser_of, prepare

PARTS = ["speed", "imported", "finetune", "two_hosts", "recommender", "large_plans"]


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    bench = prepare(args)
    built = [f"--bin={bench.binaries}"]
    timed = [*built, f"--rounds={bench.rounds}"]
    with_peers = [*timed, f"--python={bench.python}"]
    options = {
        "finetune": [*with_peers, "--count=32"],
        "recommender": timed,
        "large_plans": built,
    }
    failed = []
    for part in args.only:
        print(f"\n## {part}.py\n", flush=True)
        if part == "two_hosts" and (os.geteuid() or "mpi" not in bench.backends):
            print("It is skipped, because it needs root and MPI.")
            continue
        command = [sys.executable, f"{ROOT}/benches/{part}.py"]
        if subprocess.call([*command, *options.get(part, with_peers)]):
            failed.append(part)
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
