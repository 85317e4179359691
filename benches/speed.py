#!/usr/bin/env python3
"""Time Oarlock beside PyTorch and JAX on two cores, and print Markdown tables.

It builds Oarlock, installs the peers under target/bench, and lets all sides take
turns in every round. A ratio is the median of the rounds' ratios, with their range.
"""

import json
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from statistics import mean, median
from typing import Any

from jobs import (
    WARM_UPS,
    Command,
    Job,
    Run,
    launch,
    oarlock,
    output_of,
    peer,
    pytorch,
    train,
)
from prepare import DISTILGPT2, RANKS, SMOLLM2, Bench, parser_of, prepare

PEER_MODES = {"data": "DDP", "fsdp": "FSDP2", "tensor": "PyTorch tensor parallel"}

Rounds = dict[str, list[Run]]


def interleaved(bench: Bench, sides: dict[str, tuple[Command, Job]]) -> Rounds:
    rounds: Rounds = {name: [] for name in sides}
    for number in range(bench.rounds):
        print(f"round {number + 1} of {bench.rounds}", file=sys.stderr, flush=True)
        # Every other round goes backward, so that a drift favours no side.
        for name in list(sides)[:: -1 if number % 2 else 1]:
            rounds[name].append(train(*sides[name]))
    return rounds


def table(title: str, heading: str, rows: Iterable[Iterable[str]]) -> None:
    print(f"\n### {title}\n\n| {heading} |\n|{'---|' * len(heading.split('|'))}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def spread(values: list[float], style: str) -> str:
    middle, low, high = (format(pick(values), style) for pick in (median, min, max))
    return f"{middle} ({low} to {high})"


def ratio(above: list[float], below: list[float]) -> str:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return spread(ratios, ".0f" if median(ratios) >= 20 else ".2f")


def speeds(rounds: Rounds) -> dict[str, list[float]]:
    return {name: [run.tokens_per_second for run in rounds[name]] for name in rounds}


def our_ops(bench: Bench) -> dict[str, Any]:
    command = [*launch(bench.binaries, RANKS), str(bench.binaries / "examples/speed")]
    return dict(json.loads(output_of(command)[0]))


def race(
    bench: Bench, job: Job, ours: dict[str, Command], peers: dict[str, Command]
) -> Rounds:
    """Prints each side's speed, and our best plan against the fastest peer."""
    # Like stands next to like, where the load on the machine is most alike.
    order = [
        name for pair in PEER_MODES.items() for name in pair if name in ours | peers
    ]
    sides = {name: (ours | peers)[name] for name in [*order, *ours, *peers]}
    peaks = [our_ops(bench)["flops"]]
    rounds = interleaved(bench, {name: (sides[name], job) for name in sides})
    peak = max(*peaks, our_ops(bench)["flops"])
    speed, flops = speeds(rounds), bench.flops_per_token(job)
    table(
        f"{Path(job.model).name}, {job.batch} × {job.seq}",
        f"Set-up | Tokens a second | Share of {peak / 1e9:.0f} GFLOP/s",
        (
            [
                name,
                spread(speed[name], ",.0f"),
                f"{median(speed[name]) * flops / peak:.0%}",
            ]
            for name in ours | peers
        ),
    )
    best, rival = (
        max(side, key=lambda it: median(speed[it])) for side in (ours, peers)
    )
    pairs = [(best, rival), *PEER_MODES.items(), (best, "1 rank, 1 thread")]
    pairs += [(f"{mode} over mpi", mode) for mode in PEER_MODES]
    known = [(a, b) for a, b in pairs if a in speed and b in speed]
    table(
        "Ratios",
        "Ours | Against | Speed",
        ([a, b, ratio(speed[a], speed[b])] for a, b in known),
    )
    return rounds


def on_one_process(bench: Bench, *options: str) -> dict[str, Command]:
    return {
        "PyTorch, 2 threads": pytorch(bench.python, 1, "none", *options),
        "PyTorch, compiled": pytorch(bench.python, 1, "none", "--compile", *options),
    }


def gpt2(bench: Bench, job: Job) -> Rounds:
    ours = {it: oarlock(bench.binaries, RANKS, it) for it in ["auto", *PEER_MODES]}
    if "mpi" in bench.backends:
        for mode in PEER_MODES:
            ours[f"{mode} over mpi"] = oarlock(bench.binaries, RANKS, mode, "mpi")
    ours["1 rank, 1 thread"] = oarlock(bench.binaries, 1, "data", threads=1)
    peers = {PEER_MODES[it]: pytorch(bench.python, RANKS, it) for it in PEER_MODES}
    peers |= on_one_process(bench)
    peers["JAX"] = peer(bench.python, 1, "train_jax.py")
    rounds = race(bench, job, ours, peers)

    def memory(mode: str) -> list[str]:
        command = pytorch(bench.python, RANKS, mode, "--stock-malloc")
        own = max(run.peak_mib for run in rounds[mode])
        theirs = train(command, replace(job, steps=3)).peak_mib
        return [mode, f"{own:,.0f}", f"{theirs:,.0f}", f"{own / theirs:.2f}"]

    table(
        "Peak MiB of a rank", "Mode | Ours | PyTorch | Ratio", map(memory, PEER_MODES)
    )
    return rounds


def mini(bench: Bench) -> None:
    rounds = gpt2(bench, bench.job("gpt2-mini", 8, 128, steps=17))
    waits = {it: [run.seconds_to_first_step for run in rounds[it]] for it in rounds}
    table(
        "Seconds from the command to the end of the first step",
        "Plan | Ours | DDP under torchrun | Sooner by",
        (
            [
                it,
                spread(waits[it], ".2f"),
                spread(waits["DDP"], ".2f"),
                ratio(waits["DDP"], waits[it]),
            ]
            for it in ("auto", "data")
        ),
    )


def distilgpt2(bench: Bench) -> None:
    gpt2(bench, bench.job(DISTILGPT2, 4, 128, steps=5))


def llama(bench: Bench) -> None:
    ours = {"auto": oarlock(bench.binaries, RANKS, "auto")}
    race(bench, bench.job(SMOLLM2, 2, 128, steps=5), ours, on_one_process(bench))


def bf16(bench: Bench) -> None:
    in_f32 = oarlock(bench.binaries, RANKS, "auto")
    ours = {"bf16": [*in_f32, "--dtype=bf16"], "f32": in_f32}
    peers = on_one_process(bench, "--dtype=bf16")
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        print("PyTorch in bf16 is skipped: it needs AVX-512 BF16", file=sys.stderr)
        peers = {}
    jax = {"JAX": peer(bench.python, 1, "train_jax.py", "--dtype=bf16")}
    for job, sides in [
        (bench.job(DISTILGPT2, 4, 128, steps=5), ours | peers | jax),
        (bench.job(SMOLLM2, 4, 256, steps=4), ours | peers),
    ]:
        speed = speeds(interleaved(bench, {it: (sides[it], job) for it in sides}))
        table(
            f"{Path(job.model).name} in bf16, {job.batch} × {job.seq}",
            "`auto` against | Speed",
            ([it, ratio(speed["bf16"], speed[it])] for it in sides if it != "bf16"),
        )


def drift(bench: Bench) -> None:
    """How far the losses in bf16 are from the same system's in f32."""
    job = bench.job("gpt2-mini", 2, 64, steps=200)

    def row(name: str, command: Command) -> list[str]:
        runs = (train([*command, f"--dtype={it}"], job).steps for it in ("f32", "bf16"))
        gaps = [abs(a["loss"] - b["loss"]) for a, b in zip(*runs, strict=True)]
        return [name, f"{mean(gaps):.1e}", f"{max(gaps):.1e}"]

    table(
        f"gpt2-mini, {job.batch} × {job.seq}, {job.steps} steps",
        "Losses in bf16 against f32 | Mean gap | Largest gap",
        [
            row("Oarlock, `auto`", oarlock(bench.binaries, RANKS, "auto")),
            row("PyTorch's autocast", pytorch(bench.python, 1, "none")),
        ],
    )


def context(bench: Bench) -> None:
    job = bench.job("llama-nano", 1, 8192, steps=4)
    alone, shared = (
        oarlock(bench.binaries, it, "context", threads=1) for it in (1, RANKS)
    )
    speed = speeds(interleaved(bench, {"alone": (alone, job), "shared": (shared, job)}))
    table(
        "llama-nano, 1 × 8,192",
        "Ours | Against | Speed",
        [["context", "1 rank, 1 thread", ratio(speed["shared"], speed["alone"])]],
    )


def experts(bench: Bench) -> None:
    ours = {it: oarlock(bench.binaries, RANKS, it) for it in ["auto", "expert"]}
    peers = on_one_process(bench)
    job = bench.job("qwen3-moe-mini", 8, 128, steps=12)
    sides = {name: (command, job) for name, command in (ours | peers).items()}
    speed = speeds(interleaved(bench, sides))
    table(
        "qwen3-moe-mini, 8 × 128",
        "Ours | Against | Speed",
        ([a, b, ratio(speed[a], speed[b])] for a in ours for b in peers),
    )


def ops(bench: Bench) -> None:
    ours, theirs = [], []
    for _ in range(bench.rounds):
        ours.append(our_ops(bench))
        command = peer(bench.python, RANKS, "dtensor_ops.py", "--samples=7")
        theirs.append(json.loads(output_of(command)[0]))
    bandwidth = median(it["bytes_per_second"] for it in ours)
    # The least that all ranks must read and write, in matrices of 64 MiB.
    matrices = {"roll_sharded_axis": 2, "cat_sharded_axis": 4, "cat_other_axis": 4}
    matrices["all_reduce_64MiB"] = 2 * RANKS

    def row(op: str) -> list[str]:
        own = [it["seconds"][op] for it in ours]
        other = [it[op]["median_seconds"] for it in theirs]
        share = matrices.get(op, 0) * 2**26 / median(own) / bandwidth
        times = [f"{1e6 * median(it):,.1f}" for it in (own, other)]
        return [f"`{op}`", *times, ratio(other, own), f"{share:.0%}" if share else ""]

    heading = "Op | Ours, µs | DTensor or gloo, µs | Faster by"
    heading += f" | Share of {bandwidth / 1e9:.0f} GB/s"
    table("Ops on two ranks", heading, map(row, ours[0]["seconds"]))


def scaling(bench: Bench) -> None:
    base, data = (
        bench.job("gpt2-mini-long", 8, 128, steps=8),
        oarlock(bench.binaries, RANKS, "data"),
    )
    sides = {
        "8 × 128": (data, base),
        "10 times the batch": (data, replace(base, batch=80, steps=4)),
        "8 times the sequence": (data, replace(base, seq=1024, steps=4)),
        "8 ranks": (oarlock(bench.binaries, 8, "data"), base),
    }
    rounds = interleaved(bench, sides)
    work = {
        name: bench.flops_per_token(job) * job.batch * job.seq
        for name, (_, job) in sides.items()
    }
    times = {
        it: [median(s["seconds"] for s in run.steps[WARM_UPS:]) for run in rounds[it]]
        for it in sides
    }
    peaks = {it: max(run.peak_mib for run in rounds[it]) for it in sides}
    first, *others = sides
    table(
        f"Growth from gpt2-mini, {first}, under `data`",
        "Change | Work | Step time | Peak memory of a rank",
        (
            [
                it,
                f"{work[it] / work[first]:.2f}",
                ratio(times[it], times[first]),
                f"{peaks[it] / peaks[first]:.2f}",
            ]
            for it in others
        ),
    )


SUITES: list[Callable[[Bench], None]] = [
    mini,
    distilgpt2,
    llama,
    bf16,
    drift,
    context,
    experts,
    ops,
    scaling,
]


def main() -> None:
    names = [suite.__name__ for suite in SUITES]
    parser = parser_of(__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    bench = prepare(args)
    for suite in SUITES:
        if suite.__name__ in args.only:
            suite(bench)


if __name__ == "__main__":
    main()
