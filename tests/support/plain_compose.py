"""compose.yaml's services as plain processes, for machines without a Docker engine.

Each runs its own command with its own environment. What Docker would provide is replaced: a
container's network by a loopback address, a volume by a directory, and its DNS by a small server.
"""

import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml
from dnslib import QTYPE, RR, A
from dnslib.server import DNSLogger, DNSServer

from rangeline.services.cli.launcher import local_prometheus, local_redis
from rangeline.services.cli.launcher.programs import find_program
from rangeline.services.runtime.parent_death import wrap_with_parent_death_signal
from support.harness import wait_until

ROOT = Path(__file__).parents[2]
_PROGRAMS = {
    "redis-server": local_redis.PACKAGE,
    "prometheus": local_prometheus.PACKAGE,
    "nginx": "nginx >=1.27.3",
}
_ENTRYPOINTS = {"prometheus": ["prometheus"]}


def load_compose_config(**variables):
    """Return compose.yaml's services as `docker-compose config` resolves them."""
    compose = find_program("docker-compose", "docker-compose >=2.24")
    command = [compose, "--env-file", os.devnull, "config", "--format", "json"]
    completed = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (0, "")
    return json.loads(completed.stdout.replace("$$", "$"))["services"]


class PlainCompose(ExitStack):
    def __init__(self, directory, **variables):
        super().__init__()
        self.directory = directory
        self.services = load_compose_config(**variables)
        self.addresses = defaultdict(list)
        """The replicas' addresses, by service."""
        network = f"127.{random.SystemRandom().randrange(1, 255)}.{os.getpid() % 256}"
        self._free_addresses = (f"{network}.{host}" for host in itertools.count(2))
        self._processes = {}
        directories = [str(find_program(*program).parent) for program in _PROGRAMS.items()]
        self._path = os.pathsep.join([str(Path(sys.executable).parent), *directories, os.defpath])

        dns = DNSServer(self, "127.0.0.1", 0, logger=DNSLogger(logf=lambda _: None))
        dns.start_thread()
        self.callback(dns.server.server_close)
        self.callback(dns.stop)
        self._dns_address = f"127.0.0.1:{dns.server.server_address[1]}"

    def resolve(self, request, _):
        """Answer a DNS `request` with the replicas' addresses. dnslib calls this."""
        reply, name = request.reply(), request.q.qname
        for address in self.addresses.get(str(name).rstrip("."), ()):
            reply.add_answer(RR(name, QTYPE.A, rdata=A(address), ttl=600))
        return reply

    def get_volume_path(self, name):
        (self.directory / name).mkdir(exist_ok=True)
        return self.directory / name

    def run_to_completion(self, name):
        """Run the service `name` and wait for it to exit."""
        subprocess.run(
            **self._build_popen_arguments(name, "", self.services[name]["command"]), check=True
        )

    def start_replica(self, name):
        """Start another replica of the service `name`, and return its address."""
        address = next(self._free_addresses)
        self._launch_process(name, address)
        self.addresses[name].append(address)
        return address

    @contextmanager
    def restart_replica(self, name, address):
        """Stop a replica with SIGTERM, and start it at the same address when the block ends."""
        self._processes[address].terminate()
        self._processes[address].wait(40)
        yield
        self._launch_process(name, address)

    def _launch_process(self, name, address):
        command = _ENTRYPOINTS.get(name, []) + self.services[name]["command"]
        command = [word for word in command if word != "docker-entrypoint.sh"]  # the image's
        launch = self._build_popen_arguments(name, address, command)
        log = self.enter_context((self.directory / f"{name}-{address}.log").open("a"))
        child = subprocess.Popen(
            wrap_with_parent_death_signal(launch.pop("args")), **launch, stdout=log, stderr=log
        )
        self.callback(child.wait, 40)
        self.callback(child.terminate)
        self._processes[address] = child

    def kill_replica(self, name, address):
        self._processes[address].kill()
        self.addresses[name].remove(address)

    def is_healthy(self, name, address):
        kind, *test = self.services[name]["healthcheck"]["test"]
        command = test if kind == "CMD" else ["sh", "-c", *test]
        completed = subprocess.run(
            **self._build_popen_arguments(name, address, command), capture_output=True
        )
        return completed.returncode == 0

    def wait_until_healthy(self, name):
        for address in self.addresses[name]:
            wait_until(
                lambda host=address: self._assert_running(host) and self.is_healthy(name, host)
            )

    def read_log(self, name):
        return "".join(path.read_text() for path in self.directory.glob(f"{name}-*.log"))

    def _assert_running(self, address):
        assert self._processes[address].poll() is None, self.read_log("*")
        return True

    def _build_popen_arguments(self, name, address, command):
        """Return `Popen` arguments that emulate a container's paths, addresses and variables."""
        service, container_root = self.services[name], self.get_volume_path(f"{name}-{address}")
        substitutions = {"0.0.0.0": address, "127.0.0.1": address, "127.0.0.11": self._dns_address}
        substitutions |= {"/tmp": str(container_root), "/secrets": str(container_root / "secrets")}
        for mount in service["volumes"]:
            substitutions[mount["target"]] = str(container_root) + mount["target"]
        pattern = "|".join(map(re.escape, sorted(substitutions, key=len, reverse=True)))

        def translate_text(text):
            return re.sub(rf"(?<![\w.])({pattern})\b", lambda match: substitutions[match[0]], text)

        for mount in service["volumes"]:
            if not (target := Path(substitutions[mount["target"]])).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                self._create_mount(mount, target, translate_text)
        inherited = {name: os.environ[name] for name in os.environ.keys() & {"PYTHONPATH"}}
        environment = {k: translate_text(v) for k, v in service.get("environment", {}).items()}
        environment["http_proxy"] = f"http://{address}:3128"  # Docker can set one; none listens
        return {
            "args": [translate_text(word) for word in command],
            "env": {"PATH": self._path, "HOME": str(container_root)} | inherited | environment,
            "cwd": container_root,
        }

    def _create_mount(self, mount, target, translate_text):
        source = Path(mount["source"])
        if mount["source"] == "service-secrets" and mount.get("read_only"):
            shutil.copytree(self.get_volume_path("service-secrets"), target)
            for url in target.glob("*-url"):  # the system's resolver does not know these names
                url.write_text(re.sub(r"(?<=@)\w+", self._get_first_address, url.read_text()))
        elif mount["type"] == "volume":
            target.symlink_to(self.get_volume_path(mount["source"]))
        elif source.name == "nginx.conf":
            as_root = "user root;" if os.geteuid() == 0 else ""  # or it looks for a group `nobody`
            target.write_text(as_root + translate_text(source.read_text()))
        elif source.name == "prometheus":
            shutil.copytree(source, target)
            self._resolve_targets(target / "prometheus.yml")
        else:
            target.symlink_to(source)

    def _get_first_address(self, name):
        return next(iter(self.addresses[name[0]]), "")

    def _resolve_targets(self, path):
        """Replace DNS discovery with static targets, since Prometheus uses the system resolver."""
        configuration = yaml.safe_load(path.read_text())
        for job in configuration["scrape_configs"]:
            job["static_configs"] = [
                {
                    "targets": [f"{address}:{query['port']}" for address in self.addresses[name]],
                    "labels": {"__meta_dns_name": name},
                }
                for query in job.pop("dns_sd_configs")
                for name in query["names"]
            ]
        path.write_text(yaml.safe_dump(configuration))
