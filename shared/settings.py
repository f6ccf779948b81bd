"""Settings, from `RANGELINE_*` environment variables."""

import os
import re
from pathlib import Path
from typing import Annotated, Final, Literal

import msgspec
from msgspec import Meta, field

from rangeline.shared.errors import InvalidInputError, prefix_errors
from rangeline.shared.schema import Record, to_record

ServiceName = Literal["ingest", "inference", "jobs", "cost"]  # Typer cannot resolve a `type` alias
SERVICES: Final[tuple[ServiceName, ...]] = ("ingest", "inference", "jobs", "cost")
MAX_LOCAL_WORKERS: Final = 6
"""The number of metrics ports that are reserved for the workers on one machine."""
PORT_COUNT: Final = 20
"""The number of consecutive ports that the processes use, starting at `Settings.port`."""

_PREFIX: Final = "RANGELINE_"
_REDIS_PORT_OFFSET: Final = 4
_PROMETHEUS_PORT_OFFSET: Final = 9
_METRICS_PORT_OFFSET: Final = 10
_PATH_SETTINGS: Final = "home", "data_roots", "tls_certificate", "tls_key"
_URL_SCHEME: Final = re.compile(r"(?:^|:)\s*([a-z][a-z0-9+.-]*://)", re.IGNORECASE)
"""Matches at the start of a path, or of an item in a colon-separated list of paths."""
_Positive = Annotated[int, Meta(ge=1)]


def _get_default_home() -> str:
    import platformdirs  # deferred, since `rangeline --help` loads this module

    return platformdirs.user_data_dir("rangeline")


class Settings(Record, frozen=True, kw_only=True):
    """The configuration of every process. `RANGELINE_<FIELD>` sets each field.

    Alternatively, `RANGELINE_<FIELD>_FILE` names a file that contains the value.
    """

    home: str = field(default_factory=_get_default_home)
    host: str = "127.0.0.1"
    """The host that services listen on and that clients connect to."""
    port: Annotated[int, Meta(ge=1, le=65500)] = 50051
    """Ingest's port. Inference, jobs and cost use the next three."""
    redis_url: str | None = None
    redis_fsync: Literal["always", "everysec", "no"] = "always"
    """When the local Redis flushes its append-only file to disk."""
    redis_memory_mib: _Positive = 2048
    """The local Redis's memory limit."""
    token: str | None = None
    """The operator's bearer token, which authorises every call."""
    sender_token: str | None = None
    """Authorises sending frames and reading results, but no job and no change to a model."""
    tls_certificate: str | None = None
    """A PEM file: a server's certificate chain, or the certificate that a client trusts."""
    tls_key: str | None = None
    max_backlog: _Positive = 10_000
    """The number of queued frames of one model version at which ingest rejects frames."""
    max_tracks: _Positive = 100_000
    """The number of live tracks at which ingest rejects new tracks."""
    track_ttl_s: _Positive = 3600
    """The time from a track's last result until the track expires."""
    result_ttl_s: _Positive = 3600
    max_results: _Positive = 200_000
    """The maximum number of retained results, regardless of their age."""
    max_loaded_mib: _Positive = 2048
    """The capacity of inference's LRU model cache, measured by the size of the ONNX graphs."""
    data_roots: str | None = None
    """The colon-separated directories under which a job may read data."""
    study_url: str | None = None
    """A PostgreSQL database for searches. Without one, they use SQLite under `home`."""
    max_jobs: _Positive = 2000
    """The maximum number of job records. The oldest finished jobs are evicted first."""
    job_niceness: Annotated[int, Meta(ge=0, le=19)] = 10
    """The niceness of job processes, which gives serving CPU priority on the same machine."""
    log_level: Literal["debug", "info", "warning", "error"] = "warning"
    threads: _Positive = 1
    """ONNX Runtime threads for each loaded model."""
    provider: str = "CPUExecutionProvider"
    """The ONNX Runtime execution provider for inference, such as `CUDAExecutionProvider`."""

    def __post_init__(self) -> None:
        if self.host.count(":") == 1 or "/" in self.host:
            raise InvalidInputError(
                f"the host must be a host name or an IP address, not {self.host!r}. "
                "Set the port separately."
            )
        for name in _PATH_SETTINGS:
            _reject_url(_PREFIX + name.upper(), getattr(self, name) or "")

    @classmethod
    def from_environment(cls, **overrides: object) -> Settings:
        """Read the settings from the environment. `overrides` that are not None take precedence."""
        values = {}
        for setting in msgspec.structs.fields(cls):
            if (value := overrides.get(source := setting.name)) is None:
                source = _PREFIX + setting.name.upper()
                value = os.environ.get(source) or _read_setting_file(f"{source}_FILE")
            if value is not None:
                with prefix_errors(f"{source}={value} is not valid"):
                    values[setting.name] = to_record(str(value), setting.type, strict=False)
        return cls(**values)

    def to_environment(self) -> dict[str, str]:
        """Return the environment variables that pass these settings to a child process."""
        values = msgspec.structs.asdict(self) | {"home": self.home_directory}
        return {
            _PREFIX + name.upper(): str(value)
            for name, value in values.items()
            if value is not None
        }

    @property
    def home_directory(self) -> Path:
        return Path(self.home).expanduser().absolute()

    @property
    def models_directory(self) -> Path:
        return self.home_directory / "models"

    @property
    def runs_directory(self) -> Path:
        return self.home_directory / "runs"

    @property
    def redis_port(self) -> int:
        """The port of the local Redis, which is used if `redis_url` is not set."""
        return self.port + _REDIS_PORT_OFFSET

    @property
    def prometheus_port(self) -> int:
        return self.port + _PROMETHEUS_PORT_OFFSET

    def get_grpc_port(self, service: ServiceName) -> int:
        return self.port + SERVICES.index(service)

    def get_address(self, service: ServiceName) -> str:
        """Return the `host:port` of the gRPC server of `service`."""
        return self._format_address(self.get_grpc_port(service))

    def get_metrics_port(self, process: ServiceName | Literal["worker"]) -> int:
        return self.port + _METRICS_PORT_OFFSET + (*SERVICES, "worker").index(process)

    def get_metrics_url(self, process: ServiceName | Literal["worker"]) -> str:
        return f"http://{self._format_address(self.get_metrics_port(process))}/metrics"

    def get_metrics_addresses(self, worker_count: int = MAX_LOCAL_WORKERS) -> dict[str, str]:
        """Map each metrics address to its process name. A worker binds the first free address."""
        names = *SERVICES, *["worker"] * worker_count
        first_port = self.get_metrics_port("ingest")
        return {self._format_address(port): name for port, name in enumerate(names, first_port)}

    def _format_address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


def _reject_url(variable: str, path: str) -> None:
    """Raise if `path` is a URL. The error shows only its scheme, since it may have a password."""
    if scheme := _URL_SCHEME.search(path):
        raise InvalidInputError(
            f"{variable} must be a file system path, not a URL ({scheme[1]}...). "
            "To use remote storage, mount it and set the path of the mount."
        )


def _read_setting_file(variable: str) -> str | None:
    """Return the single line of the file that the environment `variable` names, if it is set."""
    if not (path := os.environ.get(variable)):
        return None
    _reject_url(variable, path)
    try:
        text = Path(path).read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise InvalidInputError(f"{variable}={path} cannot be read ({error.strerror}).") from None
    if not text or not text.isprintable():  # an empty token would leave the services open
        raise InvalidInputError(f"{variable}={path} must hold one line of UTF-8 text.")
    return text
