"""Runs seeded random programs, and compares each with its own function on plain JAX.

    python -m benchmarks.proof --seeds 0 5000 --log emulation.jsonl
    python -m benchmarks.proof --seeds 0 500 --log spu.jsonl --spu
    python -m benchmarks.proof --shrink 17 230

Seeds that the log already holds are skipped, so the same command resumes a run. With --spu, each program also goes
through `check`, in emulation, and the log notes whether its verdict is SPU's. The exit status is 1 if a program is
silently wrong or crashes.
"""

import argparse
import collections
import json
import os
import sys
import warnings
from pathlib import Path

# The programs are tiny, so XLA's optimiser would take far longer than it saves.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
os.environ.setdefault("MPC_APPROX_CACHE", "")
sys.path.append(str(Path(__file__).parent.parent / "tests"))

import jax
import random_programs
from random_programs import FAILURES, Program

import mpc_approx

# JAX keeps every operation that it has compiled, and a process may hold only so many mappings of memory.
PROGRAMS_BETWEEN_CLEARINGS = 700


class Parties:
    """One session for all programs, unless one of them ends it."""

    def __init__(self):
        self.session = None

    def __call__(self, function, *arguments):
        self.session = self.session or mpc_approx.Session()
        try:
            return self.session(function)(*arguments)
        except mpc_approx.RunError:
            self.session = None
            raise


def record(program, run, with_check):
    outcome = random_programs.outcome(program, run)
    entry = {"seed": program.seed, "verdict": outcome.verdict, "detail": outcome.detail, "program": str(program)}
    return entry | ({"check": random_programs.passes_check(program)} if with_check else {})


def summarize(entries):
    for verdict, count in collections.Counter(entry["verdict"] for entry in entries).most_common():
        seeds = [entry["seed"] for entry in entries if entry["verdict"] == verdict]
        print(f"{verdict}: {count}", *(["seeds", *seeds] if verdict in FAILURES else []))
    if checked := [entry for entry in entries if "check" in entry]:
        missed = [entry["seed"] for entry in checked if entry["check"] and entry["verdict"] != "right"]
        alarms = [entry["seed"] for entry in checked if not entry["check"] and entry["verdict"] == "right"]
        print(f"check agrees with SPU on {len(checked) - len(missed) - len(alarms)} of {len(checked)}")
        print(f"it passed seeds that were off on SPU: {missed}; it failed seeds that were right on SPU: {alarms}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 200), metavar=("FIRST", "END"))
    parser.add_argument("--spu", action="store_true", help="run on three real parties instead of in emulation")
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="a line of JSON for each program")
    parser.add_argument("--shrink", type=int, nargs="+", metavar="SEED", help="show the simplest form of each")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    run = random_programs.on_spu(Parties()) if arguments.spu else random_programs.emulated
    if arguments.shrink:
        for seed in arguments.shrink:
            program = random_programs.shrunk(Program.random(seed), run)
            print(program, random_programs.outcome(program, run), flush=True)
        return 0

    with arguments.log.open("a+") as log:
        log.seek(0)
        entries = {entry["seed"]: entry for entry in map(json.loads, log)}
        for count, seed in enumerate(sorted(set(range(*arguments.seeds)) - entries.keys()), 1):
            entries[seed] = entry = record(Program.random(seed), run, arguments.spu)
            print(json.dumps(entry), file=log, flush=True)
            if entry["verdict"] in FAILURES:
                print(f"{entry['verdict']}: {entry['program']}: {entry['detail']}", flush=True)
            if count % PROGRAMS_BETWEEN_CLEARINGS == 0:
                jax.clear_caches()
    summarize(list(entries.values()))
    return 1 if any(entry["verdict"] in FAILURES for entry in entries.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
