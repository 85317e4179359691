"""Check Oarlock's results against those of PyTorch.

`losses` checks every layout against PyTorch on one process. `generate` checks
greedy and beam search against transformers, token for token.
Run it with a Python that has torch, safetensors and transformers.
"""

import argparse
import json
import sys
from pathlib import Path

from jobs import ROOT, Job, launch, oarlock, output_of, peer, pytorch, train

LOSS_TOLERANCE = 5e-4
NORM_TOLERANCE = 5e-3
PROMPTS = [
    "The capital of France is",
    "Zoë said, “naïve café",
    # GPT-2 soon ends the text after the first two of these, and SmolLM2 after the rest.
    "Follow us on Twitter and like us on",
    "I hope this helps. Let me know if you have any",
    'if __name__ == "__main__":\n    main',
    "Keep exploring, and who knows what you will discover next? Happy",
]


def losses(args: argparse.Namespace) -> None:
    job = Job(args.model, args.data, args.batch, args.seq, args.steps)
    reference = train(pytorch(sys.executable, 1, "none"), job).steps
    modes = ["data", "fsdp", "tensor", "pipeline", "auto"]
    layouts = [(ranks, mode) for ranks in args.ranks for mode in modes]
    layouts += [(4, mesh) for mesh in args.meshes]
    failed = False
    print("backend  ranks  layout            loss error  norm error  peak MiB")
    for backend in args.backends:
        for ranks, layout in layouts:
            run = train(oarlock(args.bin, ranks, layout, backend), job)
            pairs = list(zip(run.steps, reference, strict=True))
            loss = [abs(a["loss"] - b["loss"]) for a, b in pairs]
            norm = [abs(a["grad_norm"] / b["grad_norm"] - 1) for a, b in pairs]
            good = all(error <= LOSS_TOLERANCE for error in loss)
            good &= all(error <= NORM_TOLERANCE for error in norm)
            failed |= not good
            print(
                f"{backend:7}  {ranks:5}  {layout:16}  {max(loss):10.1e}  "
                f"{max(norm):10.2%}  {run.peak_mib:8.0f}",
                "" if good else "FAILED",
                flush=True,
            )
    sys.exit(failed)


def generate(args: argparse.Namespace) -> None:
    job = ["--model", args.model, "--max-new-tokens", str(args.max_new_tokens)]
    command = peer(sys.executable, 1, "generate_transformers.py", *job, "--beams")
    lines, _ = output_of([*command, *map(str, args.beams), "--", *args.prompts])
    failed = False
    print("ranks  beams  tokens  ended  log-prob error  prompt")
    for want in map(json.loads, lines.splitlines()):
        for ranks in args.ranks:
            command = [*launch(args.bin, ranks), "oarlock"]
            command += ["generate", *job, "--json", "--device", args.device]
            command += ["--beams", str(want["beams"]), "--prompt", want["prompt"]]
            got = json.loads(output_of(command)[0])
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="what", required=True)
    for name in ("losses", "generate"):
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
        add("--ranks", type=int, nargs="+", default=[1, 2, 3])
        meshes = ["data=2,tensor=2", "data=2,pipeline=2"]
        add("--meshes", nargs="*", default=meshes, help="of four ranks")
    args = parser.parse_args()
    {"losses": losses, "generate": generate}[args.what](args)


if __name__ == "__main__":
    main()
