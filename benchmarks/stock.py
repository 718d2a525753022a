"""Runs a function on stock SPU as a user would: SPU's own front end, and three threads in this process."""

import concurrent.futures
import re
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import spu
from spu import libspu
from spu.utils import frontend


def run(function, *arguments, exp_squarings=8, invert_before_broadcast=True):
    """Returns the result and its figures, with every argument secret."""
    config = libspu.RuntimeConfig(libspu.ProtocolKind.ABY3, libspu.FieldType.FM64)
    config.fxp_exp_iters, config.enable_pphlo_profile = exp_squarings, True
    description = libspu.link.Desc()
    description.recv_timeout_ms = 3600_000
    for rank in range(3):
        description.add_party(f"party{rank}", f"thread{rank}")

    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(3) as pool:
        log = libspu.logging.LogOptions()
        log.enable_console_logger, log.system_log_path = False, f"{folder}/spu.log"
        libspu.logging.setup_logging(log)

        began = time.perf_counter()
        leaves = jax.tree.leaves(arguments)
        names = [f"in{i}" for i in range(len(leaves))]
        executable, shapes = frontend.compile(
            frontend.Kind.JAX,
            function,
            arguments,
            {},
            names,
            [libspu.Visibility.VIS_SECRET] * len(leaves),
            lambda outputs: [f"out{i}" for i in range(len(outputs))],
            copts=libspu.CompilerOptions(enable_optimize_denominator_with_broadcast=invert_before_broadcast),
        )
        io = spu.Io(3, config)
        runtimes = list(pool.map(lambda rank: spu.Runtime(libspu.link.create_mem(description, rank), config), range(3)))
        for name, leaf in sorted(zip(names, leaves, strict=True), key=lambda pair: -pair[1].size):
            for runtime, share in zip(
                runtimes, io.make_shares(np.asarray(leaf), libspu.Visibility.VIS_SECRET), strict=True
            ):
                runtime.set_var(name, share)

        started = time.perf_counter()
        list(pool.map(lambda runtime: runtime.run(executable), runtimes))
        seconds = time.perf_counter() - started
        outputs = [io.reconstruct([runtime.get_var(name) for runtime in runtimes]) for name in executable.output_names]
        sent = re.findall(
            r"total send bytes (\d+), recv bytes \d+, send actions (\d+)", Path(log.system_log_path).read_text()
        )

    figures = {
        "bytes": sum(int(size) for size, _ in sent),
        "messages": max(int(count) for _, count in sent),
        "seconds": seconds,
        "setup_seconds": started - began,
    }
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), figures
