"""A policy from sample data, which spends accuracy where the model needs it."""

from mpc_approx.analysis.calibration.budget import Calibration, calibrate, calibrate_model

__all__ = ["Calibration", "calibrate", "calibrate_model"]
