#!/usr/bin/env python3
"""Time unchanged PyTorch models on two ranks, and print Markdown tables.

distilgpt2 runs beside Oarlock's own GPT-2, and BERT-base and ResNet-50 beside DDP. All
sides take turns in every round. A ratio is the median of the rounds' ratios, with
their range.
"""

import os
import shutil
from pathlib import Path
from statistics import median

from jobs import PEERS, ROOT, WARM_UPS, Job, launch, oarlock, peer
from prepare import DISTILGPT2, RANKS, Bench, parser_of, prepare
from speed import interleaved, ratio, spread, table

SCRIPT = "train_module.py"
# The model, its rows, and the length of a row or the side of an image.
JOBS = {
    "distilgpt2": (DISTILGPT2, 4, 128),
    "bert": ("google-bert/bert-base-uncased", 8, 128),
    "resnet": ("microsoft/resnet-50", 8, 224),
}


def race(bench: Bench, name: str, modes: list[str], steps: int) -> None:
    model, rows, size = JOBS[name]
    job = (
        Job(model, os.devnull, rows, size, steps)
        if name == "resnet"
        else bench.job(model, rows, size, steps)
    )
    sides, pairs = {}, []
    for mode in modes:
        script = [bench.python, str(PEERS / SCRIPT), "--parallel", mode]
        ours, rival = f"Imported, `{mode}`", "DDP"
        sides[ours] = [*launch(bench.binaries, RANKS), *script]
        if name == "distilgpt2":
            rival = f"Oarlock's own GPT-2, `{mode}`"
            sides[rival] = oarlock(bench.binaries, RANKS, mode)
        else:
            sides[rival] = peer(bench.python, RANKS, SCRIPT, "--parallel", "ddp")
        pairs.append((ours, rival))
    rounds = interleaved(bench, {it: (sides[it], job) for it in sides})
    seconds = {
        it: [
            median(step["seconds"] for step in run.steps[WARM_UPS:])
            for run in rounds[it]
        ]
        for it in sides
    }
    table(
        f"{Path(model).name}, {rows} × {size}",
        "Set-up | Step, s | First step, s | Peak MiB of a rank",
        (
            [
                it,
                spread(seconds[it], ".3f"),
                f"{median(run.steps[0]['seconds'] for run in rounds[it]):.1f}",
                f"{max(run.peak_mib for run in rounds[it]):,.0f}",
            ]
            for it in sides
        ),
    )
    table(
        "Ratios",
        "Ours | Against | Speed",
        ([a, b, ratio(seconds[b], seconds[a])] for a, b in pairs),
    )


def use_package(binaries: Path, folder: Path) -> None:
    """Puts the Python package, with this build's library, on the search path."""
    package = folder / "package/oarlock"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(
        ROOT / "python/oarlock", package, ignore=shutil.ignore_patterns("*.so")
    )
    (package / "_native.abi3.so").symlink_to(binaries / "liboarlock_python.so")
    os.environ["PYTHONPATH"] = str(package.parent)


def main() -> None:
    parser = parser_of(__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=JOBS, default=list(JOBS))
    add("--parallel", nargs="+", choices=["auto", "data", "fsdp"], default=["auto"])
    add("--steps", type=int, default=7)
    args = parser.parse_args()
    if args.steps <= WARM_UPS:
        parser.error(f"it takes more than {WARM_UPS} steps")
    bench = prepare(args)
    use_package(bench.binaries, bench.folder)
    for name in args.only:
        race(bench, name, args.parallel, args.steps)


if __name__ == "__main__":
    main()
