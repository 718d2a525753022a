"""The tutorial's shape of program, with a float16 model that stock SPU cannot run at all."""

import sys

import numpy as np
import secretflow as sf
import secretflow_gpt2

import mpc_approx


def device_on_ray():
    """SecretFlow 1.14 ships without its Ray modes. This device does as they do: it pickles the function to a worker."""
    import ray

    @ray.remote
    def in_worker(function, *arguments):
        from spu import libspu
        from spu.utils import simulation

        parties = simulation.Simulator.simple(3, libspu.ProtocolKind.ABY3, libspu.FieldType.FM128)
        return simulation.sim_jax(parties, function)(*arguments)

    ray.init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=2**27)
    sf.SPU.__call__ = lambda _, function: lambda *arguments: ray.get(in_worker.remote(function, *arguments))
    return object.__new__(sf.SPU)


def main(mode, folder, party=None):
    model, exact = mpc_approx.load(folder, dtype="float16"), mpc_approx.load(folder)
    prompt = np.array([[3, 4, 5]], np.int32)
    if mode == "ray":
        spu, weights, ids = device_on_ray(), model.weights, prompt
    else:
        alice, bob, _, spu = secretflow_gpt2.connect(party, 19300)
        weights, ids = alice(lambda: model.weights)().to(spu), bob(lambda: prompt)().to(spu)

    def forward(ids, weights):
        return model.logits(weights, ids)

    with mpc_approx.approximate():
        results = {"context manager": spu(forward)(ids, weights)}
    results["wrapper"] = spu(mpc_approx.approximate()(forward))(ids, weights)
    for name, logits in results.items():
        error = np.abs((sf.reveal(logits) if party else logits) - exact.logits(exact.weights, prompt)).max()
        print(f"{name}: {'right' if error < 0.01 else error}", flush=True)
    if party:
        sf.shutdown()


if __name__ == "__main__":
    if sys.argv[1] == "three-processes" and "--party" not in sys.argv:
        sys.exit(secretflow_gpt2.start_all(sys.argv))
    main(*sys.argv[1:3], *sys.argv[4:])
