"""The numerical parts of `mpc_approx.fitting`."""
