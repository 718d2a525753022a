"""The tutorial's shape of program, with a float16 model that stock SPU cannot run at all."""

import sys

import numpy as np
import secretflow as sf
import secretflow_gpt2

import mpc_approx


def main(mode, folder, party=None):
    if mode == "ray":
        sf.init(
            list(secretflow_gpt2.PARTIES),
            address="local",
            num_cpus=8,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            object_store_memory=2**28,
        )
        alice, bob, spu = (
            sf.PYU("alice"),
            sf.PYU("bob"),
            sf.SPU(sf.utils.testing.cluster_def(list(secretflow_gpt2.PARTIES))),
        )
    else:
        alice, bob, _, spu = secretflow_gpt2.connect(party, 19300)
    model, exact, prompt = (
        mpc_approx.load(folder, dtype="float16"),
        mpc_approx.load(folder),
        np.array([[3, 4, 5]], np.int32),
    )
    weights, ids = alice(lambda: model.weights)().to(spu), bob(lambda: prompt)().to(spu)

    def forward(ids, weights):
        return model.logits(weights, ids)

    with mpc_approx.approximate():
        results = {"context manager": spu(forward)(ids, weights)}
    results["wrapper"] = spu(mpc_approx.approximate()(forward))(ids, weights)
    for name, logits in results.items():
        error = np.abs(sf.reveal(logits) - exact.logits(exact.weights, prompt)).max()
        print(f"{name}: {'right' if error < 0.01 else error}", flush=True)
    sf.shutdown()


if __name__ == "__main__":
    if sys.argv[1] == "three-processes" and "--party" not in sys.argv:
        sys.exit(secretflow_gpt2.start_all(sys.argv))
    main(*sys.argv[1:3], *sys.argv[4:])
