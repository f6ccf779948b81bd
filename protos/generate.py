"""Writes the stubs of every .proto file: `python -m rangeline.protos.generate [DIRECTORY]`."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SOURCE_ROOT = Path(__file__).resolve().parents[1] / "src"


def generate_stubs(output_directory: Path = SOURCE_ROOT) -> None:
    proto_paths = sorted((SOURCE_ROOT / "rangeline" / "protos").glob("*/*.proto"))
    _run_protoc(
        proto_paths, f"--python_out={output_directory}", f"--mypy_out=quiet:{output_directory}"
    )
    # Servers need only the descriptors, and the Open Inference Protocol has its own clients.
    service_protos = [
        path
        for path in proto_paths
        if path.parent.name == "v1" and "\nservice " in path.read_text()
    ]
    _run_protoc(
        service_protos,
        f"--grpc_python_out={output_directory}",
        f"--mypy_grpc_out=quiet:{output_directory}",
    )


def _run_protoc(proto_paths: Sequence[Path], *outputs: str) -> None:
    plugins = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{SOURCE_ROOT}", *outputs, *proto_paths],
        env=os.environ | {"PATH": plugins},
        check=True,
    )


if __name__ == "__main__":
    generate_stubs(*map(Path, sys.argv[1:]))
