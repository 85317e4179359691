#!/usr/bin/env python3
"""Time Oarlock beside PyTorch's DDP and FSDP2 on two hosts with a slow link.

The hosts are network namespaces on this machine, with one core and one rank each. That
needs root, but touches no real interface. All sides take turns in every round.
"""

import argparse
import json
import os
import secrets
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from jobs import AS_THE_PEER, PEERS, WARM_UPS, Command, Job, output_of, train
from prepare import DISTILGPT2, Bench, parser_of, prepare
from speed import interleaved, ratio, speeds, spread, table

# Addresses set aside for examples.
ADDRESSES = ["192.0.2.1", "192.0.2.2"]
CABLE = "cable"
RIVALS = {"data": "DDP", "fsdp": "FSDP2"}


@dataclass(frozen=True)
class Host:
    """The namespaces of a process, which end with it."""

    pid: int
    core: int

    def command(self, *words: str) -> Command:
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts"]
        return [*enter, "taskset", "--cpu-list", str(self.core), *words]

    def run(self, line: str) -> str:
        return output_of(self.command(*line.split()))[0]

    def link(self) -> dict:
        return dict(json.loads(self.run(f"ip -json -stats link show {CABLE}"))[0])


@contextmanager
def two_hosts(rate: str, cores: list[int]) -> Iterator[list[Host]]:
    with ExitStack() as stack:
        hosts = []
        for name, core in zip("ab", cores, strict=False):
            # It waits for the end of its input, so it cannot outlive this script.
            script = f"hostname {name} && echo made && read line"
            command = ["unshare", "--net", "--uts", "sh", "-c", script]
            pipe = subprocess.PIPE
            holder = stack.enter_context(
                subprocess.Popen(command, stdin=pipe, stdout=pipe)
            )
            if not (holder.stdout and holder.stdout.readline()):
                raise SystemExit("cannot make a network namespace: this needs root")
            hosts.append(Host(holder.pid, core))
        pair = f"{CABLE} type veth peer name {CABLE} netns {hosts[1].pid}"
        hosts[0].run(f"ip link add {pair}")
        for host, address in zip(hosts, ADDRESSES, strict=True):
            host.run(f"ip address add {address}/24 dev {CABLE}")
            limit = f"rate {rate} burst 256kb latency 100ms"
            host.run(f"tc qdisc add dev {CABLE} root tbf {limit}")
            for device in ("lo", CABLE):
                host.run(f"ip link set {device} up")
        while any(host.link()["operstate"] != "UP" for host in hosts):
            time.sleep(0.1)
        yield hosts


def on_each(hosts: list[Host], commands: list[Command]) -> Command:
    """One command that runs them all, and passes its further arguments to each."""
    first, second = (
        shlex.join(host.command(*it)) for host, it in zip(hosts, commands, strict=True)
    )
    return ["sh", "-c", f'{second} "$@" & {first} "$@" && wait $!', "sh"]


def ours(bench: Bench, node: int, plan: str, order: str) -> Command:
    place = f"--nnodes 2 --node-rank {node} --master-addr {ADDRESSES[0]}"
    command = [str(bench.binaries / "launch"), *place.split(), "--backend", "mpi"]
    command += ["--sum-order", order, "oarlock", "train", "--parallel", plan]
    return [*command, *AS_THE_PEER.split()]


def theirs(bench: Bench, node: int, mode: str) -> Command:
    place = f"RANK={node} WORLD_SIZE=2 MASTER_ADDR={ADDRESSES[0]} MASTER_PORT=29501"
    command = ["env", *place.split(), f"GLOO_SOCKET_IFNAME={CABLE}", bench.python]
    return [*command, str(PEERS / "train_torch.py"), "--parallel", mode, "--threads=1"]


def downloaded(bench: Bench, job: Job) -> Job:
    """The hosts reach nothing but each other."""
    if Path(job.model).is_dir():
        return job
    script = "import sys, huggingface_hub as hub; print(hub.snapshot_download("
    script += "sys.argv[1], allow_patterns=['*.json', 'model.safetensors']))"
    folder, _ = output_of([bench.python, "-c", script, job.model])
    return replace(job, model=folder.strip())


def megabytes_in_a_step(hosts: list[Host], command: Command, job: Job) -> float:
    """In the busier direction. A shorter run's bytes stand for the job's start."""

    def sent_in(steps: int) -> list[int]:
        before = [host.link()["stats64"]["tx"]["bytes"] for host in hosts]
        train(command, replace(job, steps=steps))
        after = [host.link()["stats64"]["tx"]["bytes"] for host in hosts]
        return [a - b for a, b in zip(after, before, strict=True)]

    return max(b - a for a, b in zip(sent_in(1), sent_in(2), strict=True)) / 1e6


def race(bench: Bench, hosts: list[Host], job: Job, args: argparse.Namespace) -> None:
    sides = {}
    for plan in [*RIVALS, "auto"]:
        for order in args.sum_orders:
            name = plan if order == args.sum_orders[0] else f"{plan}, {order}"
            sides[name] = on_each(hosts, [ours(bench, n, plan, order) for n in (0, 1)])
        if plan in RIVALS:
            commands = [theirs(bench, node, plan) for node in (0, 1)]
            sides[RIVALS[plan]] = on_each(hosts, commands)
    speed = speeds(interleaved(bench, {name: (sides[name], job) for name in sides}))
    rows = {name: [name, spread(speed[name], ",.0f")] for name in sides}
    for name in sides if args.traffic else []:
        # The planner first measures the link, with other bytes in each run.
        is_planned = name.startswith("auto")
        sent = 0 if is_planned else megabytes_in_a_step(hosts, sides[name], job)
        rows[name].append("" if is_planned else f"{sent:,.1f}")
    table(
        f"{Path(args.model).name}, {job.batch} × {job.seq}, over {args.rate}",
        "Set-up | Tokens a second" + (" | MB in a step" if args.traffic else ""),
        rows.values(),
    )
    faster = max(RIVALS.values(), key=lambda name: median(speed[name]))
    pairs = [*RIVALS.items(), ("auto", faster)]
    pairs += [(name, name.split(",")[0]) for name in sides if "," in name]
    table(
        "Ratios",
        "Ours | Against | Speed",
        ([a, b, ratio(speed[a], speed[b])] for a, b in pairs),
    )


def main() -> None:
    parser = parser_of(__doc__, rounds=3)
    add = parser.add_argument
    add("--model", default=DISTILGPT2, help="of the Hub, or of peers/make_model.py")
    add("--batch", type=int, default=4)
    add("--seq", type=int, default=128)
    add("--steps", type=int, default=5)
    add("--rate", default="1gbit", help="of the link, as tc takes it")
    add("--sum-orders", nargs="+", choices=["host", "rank", "mpi"], default=["host"])
    add("--traffic", action="store_true", help="also count the bytes of a step")
    args = parser.parse_args()
    if args.steps <= WARM_UPS:
        parser.error(f"it takes more than {WARM_UPS} steps")
    bench, cores = prepare(args), sorted(os.sched_getaffinity(0))
    job = downloaded(bench, bench.job(args.model, args.batch, args.seq, args.steps))
    with tempfile.TemporaryDirectory() as cache, two_hosts(args.rate, cores) as hosts:
        # The planner must measure this link, and not keep its speed afterward.
        os.environ.update(XDG_CACHE_HOME=cache, OARLOCK_SECRET=secrets.token_hex(16))
        race(bench, hosts, job, args)


if __name__ == "__main__":
    main()
