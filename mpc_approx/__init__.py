"""Fast, correct transformer inference on SecretFlow's SPU."""

import importlib
from typing import TYPE_CHECKING, Any

from mpc_approx.errors import ApproximationWarning, RunError, UsageError
from mpc_approx.support import versions

if TYPE_CHECKING:
    from mpc_approx import activations, layers, party
    from mpc_approx.analysis.calibration import calibrate
    from mpc_approx.analysis.frontier import compare_fit
    from mpc_approx.analysis.profiling import profile
    from mpc_approx.analysis.quality import check
    from mpc_approx.compiler.prepare import prepare
    from mpc_approx.compiler.tracing.pytorch import from_torch
    from mpc_approx.compiler.tracing.secrecy import public
    from mpc_approx.fits.piecewise import Piecewise
    from mpc_approx.fitting import fit
    from mpc_approx.hijack import approximate
    from mpc_approx.inference.generation import Generator, generate
    from mpc_approx.inference.own_function import SharedFunction
    from mpc_approx.inference.programs import prepare_generation
    from mpc_approx.inference.shared import SharedModel
    from mpc_approx.inference.tasks import pipeline
    from mpc_approx.models import load
    from mpc_approx.policy.rules import Policy
    from mpc_approx.reports.page import write_report
    from mpc_approx.reports.plots import plot_fit
    from mpc_approx.reports.terminal import show
    from mpc_approx.runtime.session import Session

__version__ = "0.1.0"
DEFAULT_MODEL = "openai-community/gpt2"
__all__ = [
    "ApproximationWarning",
    "Generator",
    "Piecewise",
    "Policy",
    "RunError",
    "Session",
    "SharedFunction",
    "SharedModel",
    "UsageError",
    "activations",
    "approximate",
    "calibrate",
    "check",
    "compare_fit",
    "fit",
    "from_torch",
    "generate",
    "layers",
    "load",
    "party",
    "pipeline",
    "plot_fit",
    "prepare",
    "prepare_generation",
    "profile",
    "public",
    "show",
    "write_report",
]

# Each name is imported on first use, so that `--help` and the kernels load nothing that they do not need.
_HOMES = {
    "approximate": "hijack",
    "calibrate": "analysis.calibration",
    "check": "analysis.quality",
    "compare_fit": "analysis.frontier",
    "fit": "fitting",
    "from_torch": "compiler.tracing.pytorch",
    "generate": "inference.generation",
    "Generator": "inference.generation",
    "load": "models",
    "Piecewise": "fits.piecewise",
    "Policy": "policy.rules",
    "pipeline": "inference.tasks",
    "plot_fit": "reports.plots",
    "prepare": "compiler.prepare",
    "prepare_generation": "inference.programs",
    "profile": "analysis.profiling",
    "public": "compiler.tracing.secrecy",
    "Session": "runtime.session",
    "SharedFunction": "inference.own_function",
    "SharedModel": "inference.shared",
    "show": "reports.terminal",
    "write_report": "reports.page",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    versions.require("python", "jax")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return __all__
