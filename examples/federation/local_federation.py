"""A SuperLink and its SuperNodes as processes of this machine, on loopback, with TLS and node authentication."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import trustme
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

HOST = "127.0.0.1"
APP = Path(__file__).parent / "app"


class LocalFederation:
    """As a context manager, it starts the SuperLink and in the end stops every process. `folder` gets keys and logs."""

    def __init__(self, folder):
        self.folder, self.port, self.processes = Path(folder).absolute(), free_port(), {}
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": str(self.folder / "flower"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "PYTHONUNBUFFERED": "1",
        }

    def __enter__(self):
        (self.folder / "flower").mkdir(parents=True, exist_ok=True)
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.folder / "ca.crt")
        certificate = authority.issue_cert(HOST)
        certificate.cert_chain_pems[0].write_to_path(self.folder / "server.pem")
        certificate.private_key_pem.write_to_path(self.folder / "server.key")
        connection = f'address = "{HOST}:{self.port}"\nroot-certificates = {json.dumps(str(self.folder / "ca.crt"))}\n'
        (self.folder / "flower/config.toml").write_text(
            f'[superlink]\ndefault = "here"\n[superlink.here]\n{connection}'
        )
        self._start(
            "superlink",
            *("flower-superlink", "--host", HOST, "--port", self.port),
            *("--ssl-ca-certfile", "ca.crt", "--ssl-certfile", "server.pem", "--ssl-keyfile", "server.key"),
            *("--enable-supernode-auth", "--disable-runtime-dependency-installation"),
        )
        try:
            self._wait_for_superlink()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure):
        self.kill(*self.processes)

    def register(self, name):
        """Makes a key for the site, and tells the SuperLink to admit it."""
        self.make_key(name)
        self.flwr("supernode", "register", f"{name}.pub", check=True, capture_output=True)

    def make_key(self, name):
        key, formats = ec.generate_private_key(ec.SECP384R1()), serialization
        private = key.private_bytes(formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption())
        public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
        (self.folder / f"{name}.key").write_bytes(private)
        (self.folder / f"{name}.pub").write_bytes(public)

    def start_site(self, name, data, memory):
        self._start(
            name,
            *("flower-supernode", "--superlink", f"{HOST}:{self.port}", "--host", HOST, "--port", free_port()),
            *("--root-certificates", "ca.crt", "--auth-supernode-private-key", f"{name}.key"),
            *("--node-config", self._toml(f"{name}.toml", name=name, data=data, folder=memory)),
        )

    def run(self, app=APP, **run_config):
        """Starts `flwr run`, whose output has the server's."""
        command = ["flwr", "run", str(app), "--stream", "--run-config", self._toml("run.toml", **run_config)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.processes["run"] = subprocess.Popen(command, cwd=self.folder, env=self.environment, **options)
        return self.processes["run"]

    def flwr(self, *arguments, **options):
        return subprocess.run(["flwr", *arguments], cwd=self.folder, env=self.environment, **options)

    def kill(self, *names):
        """Ends processes and those that they have started. A run loses no more than the round that it was in."""
        for process in map(self.processes.pop, names):
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                for member in [parent, *parent.children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def _start(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            options = {"cwd": self.folder, "env": self.environment, "stdout": log, "stderr": subprocess.STDOUT}
            self.processes[name] = subprocess.Popen(list(map(str, command)), **options)

    def _toml(self, file, **values):
        plain = {key: str(value.absolute()) if isinstance(value, Path) else value for key, value in values.items()}
        lines = [f"{key.replace('_', '-')} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in plain.items()]
        (self.folder / file).write_text("".join(lines), "utf-8")
        return file

    def _wait_for_superlink(self):
        while self.processes["superlink"].poll() is None:
            with suppress(OSError), socket.create_connection((HOST, self.port), timeout=1):
                return
            time.sleep(0.2)
        raise RuntimeError(f"The SuperLink did not start:\n{self.log('superlink')}")


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]
