"""GPT-2 inside SecretFlow: alice holds the weights, bob the prompt, and carol helps.

    pip install ".[secretflow]"        # Python 3.10
    python examples/secretflow_gpt2.py --dtype float16

Without --party, it starts all three on loopback.
"""

import argparse
import os
import subprocess
import sys

import secretflow as sf

import mpc_approx

PARTIES = ("alice", "bob", "carol")


def connect(party, port):
    """Production mode without Ray. Returns the three parties' devices and the SPU."""
    addresses = {name: {"address": f"127.0.0.1:{port + i}"} for i, name in enumerate(PARTIES)}
    sf.init(
        cluster_config={"parties": addresses, "self_party": party},
        ray_mode=False,
        cross_silo_comm_backend="brpc_link",
        # The default ends a party that waits long for another, as bob does while alice prepares her weights.
        cross_silo_comm_options={"recv_timeout_ms": 1_800_000, "timeout_in_ms": 600_000},
        logging_level="warning",
    )
    nodes = [{"party": name, "address": f"127.0.0.1:{port + 3 + i}"} for i, name in enumerate(PARTIES)]
    spu = sf.SPU(
        {"nodes": nodes, "runtime_config": {"protocol": "ABY3", "field": "FM64"}},
        link_desc={"recv_timeout_ms": 600_000},
    )
    return *map(sf.PYU, PARTIES), spu


def start_all(command):
    """Runs a script once for each party. If one fails the others would wait for ever, so they are ended."""
    processes = [subprocess.Popen([sys.executable, *command, "--party", party]) for party in PARTIES]
    try:
        return next(filter(None, (os.wait()[1] for _ in processes)), 0) and 1
    finally:
        for process in processes:
            process.kill()


def run(options):
    alice, bob, _, spu = connect(options.party, options.port)
    model = mpc_approx.load(options.model, dtype=options.dtype)  # Everyone reads the configuration; it is public.
    ids = bob(lambda: model.encode(options.prompt)[None])()
    length = sf.reveal(bob(lambda ids: ids.shape[1])(ids))

    # Every party prepares the programs, from shapes alone. Only alice opens the weights.
    generation = mpc_approx.prepare_generation(model, length, options.tokens)
    weights = alice(lambda: generation.derive(model.weights))().to(spu)

    states = [spu(generation.first)(weights, ids.to(spu))]
    for place in generation.places:
        states.append(spu(generation.step)(weights, states[-1], place))
    tokens = spu(lambda *states: [state["token"][0] for state in states])(*states)

    def show(tokens):
        print(options.prompt + model.continuation(options.prompt, map(int, tokens)), flush=True)

    sf.wait(bob(show)(tokens.to(bob)))
    sf.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--party", choices=PARTIES)
    parser.add_argument("--prompt", default="I enjoy walking with my cute dog", help="only bob reads it")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=10)
    parser.add_argument("--port", type=int, default=19300, help="the first of six")
    arguments = parser.parse_args()
    if arguments.party:
        run(arguments)
    else:
        sys.exit(start_all(sys.argv))
