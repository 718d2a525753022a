"""Runs a function of your own on three hosts. Each host starts this program with its role:

python three_hosts.py owner cluster.toml owner.key
python three_hosts.py helper cluster.toml helper.key
python three_hosts.py client cluster.toml client.key
"""

import sys

import jax
import numpy as np

from mpc_approx import party


def forward(weights, x):
    hidden = jax.nn.gelu(x @ weights["first"])
    return (hidden @ weights["second"]).argmax(-1)  # The client learns this, and nothing before it.


role, cluster, key = sys.argv[1:]
shapes = {"first": jax.ShapeDtypeStruct((8, 16), np.float32), "second": jax.ShapeDtypeStruct((16, 3), np.float32)}

if role == "owner":
    party.serve_function(cluster, role, forward, dict(np.load("weights.npz")), key=key)
elif role == "helper":
    party.serve_function(cluster, role, forward, shapes, key=key)
else:
    with party.join_function(cluster, role, forward, shapes, key=key) as private:
        print(private(np.load("inputs.npy")))
