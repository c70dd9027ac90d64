"""`python -m metricsync`: check or measure the sync, on spawned ranks or under torchrun."""

from __future__ import annotations

import argparse
import functools
import sys

from metricsync.tools import bench, check, crowd
from metricsync.tools.launch import launch
from metricsync.tools.workloads import WORKLOADS


def _ranks(text: str, fewest: int = 2) -> int:
    if not text.isdigit() or int(text) < fewest:
        raise argparse.ArgumentTypeError(f"{text!r}: give a whole number, at least {fewest}")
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
    for command, ranks in ((checking, _ranks), (timing, functools.partial(_ranks, fewest=1))):
        command.add_argument("--ranks", type=ranks, default=4, help="gloo ranks to spawn without torchrun")
        command.add_argument("--backend", help="under torchrun; by default the accelerator's, or gloo")
    checking.add_argument("--timeout", type=_positive, default=60, help="seconds to wait for a rank")
    timing.set_defaults(suite="sync")
    timing.add_argument(
        "--workload", choices=WORKLOADS, action="extend", nargs="+", help="by default, the syncs"
    )
    timing.add_argument(
        "--whole", dest="suite", action="store_const", const="whole", help="the whole computes"
    )
    timing.add_argument("--loop", dest="suite", action="store_const", const="loop", help="the training loops")
    timing.add_argument("--scale", type=_positive, nargs="+", default=[1], help="multiples of each size")
    timing.add_argument("--seconds", type=_positive, default=2, help="time spent on each contender")
    timing.add_argument("--against", choices=("nothing", "stock", "peers"), default="stock")
    timing.add_argument("--memory", action="store_true", help="also measure memory; needs Linux")
    timing.add_argument("--json", metavar="FILE", help="also write the times there")
    commands.add_parser("bench-overhead", help=bench.run_overhead.__doc__)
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
    return bench.run_overhead() if options.command == "bench-overhead" else crowd.run(options.ranks)


if __name__ == "__main__":
    sys.exit(main())
