import errno
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mpc_approx
from mpc_approx import Piecewise, UsageError
from mpc_approx.cli import common
from mpc_approx.support import files, versions

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import mpc_approx.cli", ["jax", "numpy", "rich"]),
        (
            "from mpc_approx import activations, layers",
            ["transformers", "matplotlib", "flax", "spu", "scipy.optimize", "pydantic"],
        ),
    ],
)
def test_imports_stay_light(code, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    ).split()
    assert not set(unwanted) & set(loaded)


def test_fit(cli, tmp_path):
    (tmp_path / "samples.txt").write_bytes(b"\xef\xbb\xbf0.5\r\n\r\n-1e-1\r\n")
    outputs = ["--save", tmp_path / "f.json", "--export", tmp_path / "f.py", "--plot", tmp_path / "f.png"]
    status, out, _ = cli(
        "fit",
        "gelu",
        "--max-error",
        4e-3,
        "--domain",
        "-inf",
        "1e3",
        "--samples",
        tmp_path / "samples.txt",
        "--json",
        *outputs,
    )
    points = {point["name"]: point for point in json.loads(out)["frontier"]}
    assert status == 0
    assert [points[name]["bytes"] for name in ("this fit", "SHAFT", "PUMA", "stock SPU")] == [460, 528, 920, 1108]
    assert Piecewise.load(tmp_path / "f.json").max_error == points["this fit"]["max_error"] <= 4e-3
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")
    assert "def approximation" in (tmp_path / "f.py").read_text()


@pytest.mark.parametrize("function", ["2*x^2 - max(x, 0)", "numpy:sin"])
def test_fit_takes_expressions_and_modules(cli, function):
    status, out, _ = cli("fit", function, "--domain", -1, 1, "--max-error", 0.05)
    assert status == 0
    assert "this fit" in out


@pytest.mark.parametrize(
    "function",
    ["x.__class__", "open('f')", "y + 1", "x +", "[x]", "lambda: 1", "no_such_module:f", "9**9**9**9", "'a'"],
)
def test_fit_refuses_what_is_no_formula(cli, function):
    status, out, err = cli("fit", function, "--domain", 0, 1)
    assert (status, out) == (2, "")
    assert err.startswith("error: ")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\n".encode("utf-16"), "UTF-8"),
        ("1\n".encode("utf-16-le"), "NUL"),
        (b"x\n1\n", "line 1: 'x'"),
        (b"1\n\n2,5\n", "line 3: '2,5'"),
        (b"0" * 2000, "larger than"),
    ],
)
def test_files_that_cannot_be_read_name_the_cause(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    (tmp_path / "samples.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        files.read_numbers(tmp_path / "samples.txt")


def test_show_takes_a_fit_and_refuses_what_is_no_result(capsys):
    mpc_approx.show(Piecewise.load(ROOT / "tests/fixtures/fit-v1.json"))
    assert "degree" in capsys.readouterr().out
    with pytest.raises(UsageError, match="Cannot show a dict"):
        mpc_approx.show({})


def test_pickled_samples_are_refused(tmp_path):
    np.save(tmp_path / "samples.npy", np.array([{}]))
    with pytest.raises(UsageError, match="Cannot read"):
        files.read_numbers(tmp_path / "samples.npy")


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    files.write_text(tmp_path / "fit.json", "old")
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(UsageError, match=r"No space.*Free some"):
        files.write_text(tmp_path / "fit.json", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_full_disk_under_the_output(cli, monkeypatch, tiny_gpt2):
    def fill_the_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(common, "print_json", fill_the_disk)
    status, _, err = cli("profile", "--model", tiny_gpt2, "--length", 2, "--json")
    assert status == 3
    assert "No space left on device. Free some space." in err


@pytest.mark.parametrize("arguments", [["profile", "--\x1b[2J"], ["check", "--ha=\x1b[2J"], ["\x1b[2J"]])
def test_argument_errors_echo_no_escapes(cli, capsys, arguments):
    with pytest.raises(SystemExit):
        cli(*arguments)
    err = capsys.readouterr().err
    assert "\\x1b[2J" in err
    assert "\x1b" not in err


@pytest.mark.parametrize(("package", "version"), [("python", "3.13.0"), ("jax", "0.6.1"), ("transformers", "5.0.0")])
def test_unsupported_versions_get_a_plain_message(cli, monkeypatch, package, version):
    installed = versions.installed
    monkeypatch.setattr(versions, "installed", lambda name: version if name == package else installed(name))
    status, _, err = cli("profile")
    assert status == 2
    assert f"needs {package}" in err
    assert version in err


def as_case(page):
    """Two pages need PyTorch or a real checkpoint."""
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.stem in ("pytorch", "tasks") else [])


@pytest.mark.parametrize("page", [as_case(page) for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))])
def test_the_docs_run(page, tmp_path, monkeypatch):
    """Each page's Python blocks run in order, its commands parse, and its links lead somewhere."""
    from mpc_approx import cli

    text, names = page.read_text(), {}
    if "\nimport torch\n" in text:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    for command in re.findall(r"^mpc-approx (.*?)(?:\s+#.*)?$", text, re.MULTILINE):
        assert cli.parse(shlex.split(command)).run
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))


@pytest.mark.slow
def test_the_classification_example(capsys):
    runpy.run_path(str(ROOT / "examples/classify_text.py"))
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == ["POSITIVE", "NEGATIVE"]
