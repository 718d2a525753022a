"""Imports run one way, as docs/architecture.md says. Imports inside functions count too."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import mpc_approx

PACKAGE = Path(mpc_approx.__file__).parent
REPOSITORY = Path(__file__).parent.parent
# Each may import from those before it.
ORDER = [
    "errors", "support", "_compat", "circuit", "fits", "fitting", "derivation", "kernels", "activations", "layers",
    "policy", "compiler", "runtime", "hijack", "models", "inference", "party", "analysis", "reports", "cli", "__main__",
]  # fmt: skip
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(path):
    """The full name of all that a file imports, and whether only the type checker does."""
    tree = ast.parse(path.read_text("utf-8"))
    blocks = [node for node in ast.walk(tree) if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    for_types = {node for block in blocks for node in ast.walk(block)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in for_types) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ((f"{node.module}.{alias.name}", node in for_types) for alias in node.names)


def own_imports(module):
    """The modules of ours that one imports. A public name stands for the module that defines it."""
    for name, for_types in imports(MODULES[module]):
        parent, _, last = name.rpartition(".")
        if parent == "mpc_approx" and last in mpc_approx._HOMES:
            yield f"mpc_approx.{mpc_approx._HOMES[last]}", for_types
        elif name.startswith("mpc_approx."):
            yield (name if name in MODULES else parent), for_types


def rank(module):
    return ORDER.index(module.split(".")[1])


def test_imports_run_one_way():
    inner = [module for module in MODULES if module != "mpc_approx"]
    upwards = [
        (module, imported)
        for module in inner
        for imported, _ in own_imports(module)
        if imported != "mpc_approx" and rank(imported) > rank(module)
    ]
    assert upwards == []


def test_there_is_no_cycle_within_a_folder_either():
    graph = {module: {name for name, for_types in own_imports(module) if not for_types} for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_the_top_level_is_small():
    assert len(list(PACKAGE.glob("*.py"))) <= 12


def test_private_names_of_other_packages_stand_in_one_file():
    private = re.compile(r"\b(?:jax|jnp|lax|flax|nn|spu|libspu|frontend|mlir)(?:\.\w+)*\._[a-z]\w*")
    found = {
        module: private.findall(path.read_text("utf-8"))
        for module, path in MODULES.items()
        if module != "mpc_approx._compat"
    }
    assert {module: names for module, names in found.items() if names} == {}


def test_examples_use_public_names_only():
    used = {name for path in (REPOSITORY / "examples").glob("*.py") for name, _ in imports(path)}
    ours = {name.removeprefix("mpc_approx.") for name in used if name.startswith("mpc_approx.")}
    assert "mpc_approx" in used and ours <= set(mpc_approx.__all__)


def test_every_public_name_exists():
    for name in mpc_approx.__all__:
        assert getattr(mpc_approx, name)


def test_help_and_the_kernels_import_little():
    def imported_by(code):
        heavy = "{'jax', 'spu', 'flax', 'transformers', 'torch'}"
        script = f"import sys; {code}; print(*sorted({heavy} & set(sys.modules)))"
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()

    assert importlib.util.find_spec("transformers")
    assert imported_by("import mpc_approx.cli") == []
    assert imported_by("from mpc_approx import activations, layers") == ["jax"]
