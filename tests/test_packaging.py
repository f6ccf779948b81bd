"""The generated stubs, the wheel's contents, and the modules that entry points load."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from rangeline.protos.generate import generate_stubs

ROOT = Path(__file__).parents[1]


def test_committed_stubs_are_current(tmp_path):
    generate_stubs(tmp_path)
    generated = tmp_path / "rangeline" / "protos"
    stubs = {path.relative_to(generated): path.read_text() for path in generated.glob("*/*_pb2*")}
    committed = ROOT / "protos"
    assert stubs == {
        p.relative_to(committed): p.read_text()
        for p in committed.glob("*/*_pb2*.py*")
        if p.suffix != ".pyc"
    }


def test_wheel_holds_every_package_file(tmp_path):
    packages = [link.name for link in (ROOT / "src/rangeline").iterdir() if link.is_symlink()]
    source = tmp_path / "source"
    ignore = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in "src", *packages:
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    paths = (source / "src").glob("rangeline/**", recurse_symlinks=True)
    expected = {path.relative_to(source / "src").as_posix() for path in paths if path.is_file()}
    expected -= {"rangeline/deploy/Dockerfile", "rangeline/deploy/nginx.conf"}  # compose only

    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run(command, cwd=source, capture_output=True, check=True)
    [wheel] = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if "-info/" not in name} == expected


def list_loaded_modules(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    output = subprocess.check_output([sys.executable, "-c", script, "--help"], text=True)
    return set(output.splitlines()[-1].split())


def test_help_loads_no_heavy_library():
    modules = list_loaded_modules("import rangeline.__main__")
    assert "typer" in modules
    assert not modules & {"numpy", "grpc", "redis", "torch"}


def test_client_loads_no_server_training_or_solver_module():
    modules = list_loaded_modules("from rangeline import Client; Client().close()")
    assert "rangeline.services.client" in modules
    services = {name.split(".")[2] for name in modules if name.startswith("rangeline.services.")}
    assert services == {"api", "client"}
    forbidden = {"highspy", "onnxruntime", "prometheus_client", "redis", "rq", "torch"}
    assert not modules & {*forbidden, "rangeline.costmodel", "rangeline.training"}
