"""`python -m metricsync`: check or measure the sync, on spawned ranks or under torchrun."""

from __future__ import annotations

import argparse
import sys

from metricsync.tools import bench, check, crowd, overhead
from metricsync.tools.computes import COMPUTES
from metricsync.tools.launch import launch
from metricsync.tools.workloads import WORKLOADS


def _ranks(text: str) -> int:
    if not text.isdigit() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r}: give a whole number, at least 2")
    return int(text)


def _positive(text: str) -> float:
    if not 0 < float(text) <= 10_000:
        raise argparse.ArgumentTypeError(f"{text!r}: give a number above 0, up to 10000")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m metricsync", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help=check.__doc__)
    timing = commands.add_parser("bench", help=bench.__doc__)
    for command in (checking, timing):
        command.add_argument("--ranks", type=_ranks, default=4, help="gloo ranks to spawn without torchrun")
        command.add_argument("--backend", help="under torchrun; by default the accelerator's, or gloo")
    checking.add_argument("--timeout", type=_positive, default=60, help="seconds to wait for a rank")
    timing.add_argument(
        "--workload", choices=[*WORKLOADS, *COMPUTES], action="append", help="by default, all syncs"
    )
    timing.add_argument("--whole", action="store_true", help="time all the whole computes instead")
    timing.add_argument("--scale", type=_positive, default=1, help="multiplies each workload's size")
    timing.add_argument("--seconds", type=_positive, default=2, help="time spent on each contender")
    timing.add_argument("--against", choices=("nothing", "stock", "peers"), default="stock")
    timing.add_argument("--memory", action="store_true", help="also measure memory; for computes, on Linux")
    timing.add_argument("--json", metavar="FILE", help="also write the times there")
    commands.add_parser("bench-overhead", help=overhead.__doc__)
    commands.add_parser("bench-roll-call", help=crowd.__doc__).add_argument(
        "--ranks", type=_ranks, default=1024
    )
    return parser


def main() -> int:
    options = _parser().parse_args()
    if options.command == "check":
        return launch(check.run, options, options.timeout)
    if options.command == "bench":
        return launch(bench.run, options, options)
    return overhead.run() if options.command == "bench-overhead" else crowd.run(options.ranks)


if __name__ == "__main__":
    sys.exit(main())
