#!/usr/bin/env python3
"""Time an epoch of LoRA on conversations, beside transformers and peft.

An epoch's time is the sum of its steps, and a job's memory the sum of its ranks' peaks.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from jobs import AS_THE_PEER, Command, launch, output_of, peer
from prepare import parser_of, prepare
from speed import ratio, spread, table

PEER = "transformers and peft"
# Ranks, and how the rows are made. The peer's step has eight conversations, and a
# packed row of 1,024 tokens has about as many.
OURS = {
    "Oarlock, packed, 2 ranks": (2, "--pack --seq 1024 --batch 1"),
    "Oarlock, packed, 1 rank": (1, "--pack --seq 1024 --batch 1"),
    "Oarlock, one to a row, 2 ranks": (2, "--seq 1024 --batch 8"),
}


def epoch(command: Command, ranks: int) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("r", suffix=".jsonl") as file:
        _, whole = output_of([*command, "--metrics", file.name])
        steps: list[dict[str, Any]] = [json.loads(line) for line in file]
    return {
        "seconds": sum(step["seconds"] for step in steps),
        "command": whole,
        "tokens": sum(step["tokens"] for step in steps),
        # The metrics have the peak of the largest rank.
        "mib": ranks * steps[-1]["peak_rss_bytes"] / 2**20,
    }


def main() -> None:
    parser = parser_of(__doc__, rounds=3)
    add = parser.add_argument
    add("play", type=Path, nargs="?", help="speeches; by default, the project's text")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--count", type=int, default=200, help="of conversations")
    add("--only", nargs="+", choices=OURS, default=list(OURS), metavar="SET_UP")
    args = parser.parse_args()

    bench = prepare(args)
    data = str(bench.folder / "chats.jsonl")
    play = args.play or bench.corpus()
    bench.script("make_chats.py", play, data, "--count", args.count)

    job = ["--model", args.model, "--data", data, "--epochs=1", "--lora-rank=16"]
    sides = {PEER: (peer(bench.python, 1, "finetune_transformers.py", *job), 1)}
    for name in args.only:
        ranks, rows = OURS[name]
        command = [*launch(bench.binaries, ranks), "oarlock"]
        command += ["train", *job, *rows.split(), *AS_THE_PEER.split()]
        sides[name] = (command, ranks)
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for number in range(args.rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            runs[name].append(epoch(*sides[name]))
            print(name, runs[name][-1], file=sys.stderr, flush=True)

    def of(name: str, figure: str) -> list[float]:
        return [run[figure] for run in runs[name]]

    table(
        f"{Path(args.model).name}, {args.count} conversations",
        "Set-up | Tokens | Epoch, s | Of the peer's | Memory, MiB | Of the peer's",
        (
            [
                name,
                f"{of(name, 'tokens')[0]:,.0f}",
                spread(of(name, "seconds"), ".0f"),
                ratio(of(name, "seconds"), of(PEER, "seconds")),
                spread(of(name, "mib"), ",.0f"),
                ratio(of(name, "mib"), of(PEER, "mib")),
            ]
            for name in sides
        ),
    )


if __name__ == "__main__":
    main()
