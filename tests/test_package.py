"""The package as it is installed: its wheel, its light commands, and what it says is missing."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from support import ROOT

import glassloop
from glassloop.dependencies import explain, mismatches


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    alone = {k: v for k, v in os.environ.items() if not k.endswith(("RANK", "WORLD_SIZE"))}
    return subprocess.run(command, capture_output=True, text=True, env=alone)


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    source = tmp_path / "source"
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "glassloop", source / "glassloop", ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    wanted = {str(path.relative_to(source)) for path in package.rglob("*") if path.is_file()}
    build = [
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*build, "-q", "-w", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name for name in names if ".dist-info" not in name} == wanted
    assert "glassloop/py.typed" in names and any(name.endswith("/LICENSE") for name in names)


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_imports_no_library(flag):
    code = (
        "import atexit, sys; before = set(sys.modules); from glassloop.scripts.cli import main\n"
        "new = lambda: {name.split('.')[0] for name in set(sys.modules) - before}\n"
        "atexit.register(lambda: print(new() - sys.stdlib_module_names)); main()"
    )
    result = python(code, flag)
    assert result.returncode == 0 and result.stdout.endswith("{'glassloop'}\n")


@pytest.mark.parametrize(
    ("module", "command", "wanted"),
    [
        ("yaml", "recipes", "pyyaml>="),
        ("pyarrow", "show", "pyarrow>="),
        ("rich", "train", "rich>="),
    ],
)
def test_a_missing_package_gets_its_command(module, command, wanted):
    code = f"import sys; sys.modules['{module}'] = None; from glassloop.scripts.cli import main\n"
    result = python(code + "sys.exit(main())", command)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert f"-m pip install '{wanted}" in result.stderr


@pytest.mark.parametrize("name", ["torchvision", "torchaudio", "torchcodec"])
def test_a_media_package_for_another_torch_gets_its_command(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("raise RuntimeError('operator nms does not exist')")
    # As in transformers, whose own error names no package.
    wrapped = f"try: import {name}\nexcept Exception as e: raise ModuleNotFoundError('A') from e"
    (tmp_path / "charset_normalizer.py").write_text(wrapped)
    code = f"import sys; sys.path[:0] = ['{tmp_path}']; from glassloop.scripts.cli import main\n"
    result = python(code + "sys.exit(main())", "recipes")
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert f"{name} does not load" in result.stderr and "operator nms" in result.stderr
    assert "-m pip uninstall --yes torchvision torchaudio torchcodec" in result.stderr


def test_other_errors_are_not_blamed_on_the_install():
    assert explain(RuntimeError("torchvision")) is None
    assert explain(ModuleNotFoundError("No module named 'mine'", name="mine")) is None


def test_a_version_out_of_range_gets_its_command(monkeypatch):
    assert not list(mismatches())
    real, other = metadata.version, {"deepspeed": "0.9.0", "torch": "2.12.0"}
    monkeypatch.setattr(metadata, "version", lambda name: other.get(name) or real(name))
    said = "\n".join(mismatches())
    assert "but 0.9.0 is installed" in said and "pip install 'deepspeed" in said
    assert f"pip install torch=={real('torch').partition('+')[0]}" in said


def test_the_public_names():
    assert glassloop.__all__ == [
        "Config", "Finding", "ToolEnv", "UserError", "evaluate", "load_config", "rule", "train",
    ]  # fmt: skip


def test_the_install_refuses_a_driver_that_is_too_old(tmp_path):
    shutil.copy(ROOT / "install.sh", tmp_path)
    programs = {
        ".venv/bin/python": 'echo "$@" >> asked',
        "nvidia-smi": '[ "$1" = -L ] && echo "GPU 0: A100" || echo "$DRIVER"',
    }
    for name, code in programs.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/sh\n{code}\n")
        (tmp_path / name).chmod(0o755)

    def install(**variables):
        variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        result = subprocess.run(
            ["bash", tmp_path / "install.sh"], env=variables, stderr=subprocess.PIPE
        )
        return result.stderr.decode(), "[gpu,dev]" in (tmp_path / "asked").read_text()

    said, installed = install(DRIVER="570.86.15")
    assert "580 or later" in said and "570.86.15" in said and not installed
    assert install(DRIVER="580.65.06") == ("", True)
