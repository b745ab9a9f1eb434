"""Real servers, and recordings of them for where there are none."""

import json
import lzma
import os
import signal
import socket
import subprocess
import time
from collections import defaultdict, deque
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.engine.remote.stand_in import listening
from tests.servers import is_healthy

ROOT = Path(__file__).parents[3]
FOLDER = os.environ.get("PYUQFAST_SERVERS")  # where `.ci/servers` has installed them


class RealServer:
    def __init__(self, name, *options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [ROOT / ".ci" / "servers", name, FOLDER, str(port), *options]

    def __enter__(self):
        with Path(FOLDER, f"{self._command[1]}.log").open("a") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            self._process = subprocess.Popen(self._command, **options)
        with httpx.Client(base_url=self.url, trust_env=False) as client:
            while not is_healthy(client):
                assert self._process.poll() is None, f"it did not start: see {log.name}"
                time.sleep(0.5)
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _recording(name):
    return ROOT / "tests" / "data" / "servers" / f"{name}.jsonl.xz"


def _key(path, body):
    return json.dumps([path, body], sort_keys=True)


@contextmanager
def recorded(name, url):
    """A proxy that keeps the exchanges with a real server."""
    exchanges = []

    def reply(path, body):
        method = "POST" if body else "GET"
        found = httpx.request(method, url + path, json=body or None, timeout=600, trust_env=False)
        text = found.text.replace(str(Path(FOLDER).resolve()), "FOLDER")
        exchanges.append([path, body, found.status_code, text])
        return found.status_code, text.encode(), {}

    with listening(reply) as proxy:
        yield proxy
    lines = "".join(json.dumps(exchange) + "\n" for exchange in exchanges)
    _recording(name).write_bytes(lzma.compress(lines.encode()))


@contextmanager
def replayed(name):
    replies = defaultdict(deque)
    for line in lzma.decompress(_recording(name).read_bytes()).splitlines():
        path, body, status, text = json.loads(line)
        replies[_key(path, body)].append((status, text.encode(), {}))

    def reply(path, body):
        if not (some := replies[_key(path, body)]):
            return 410, b"This request was not recorded: see CONTRIBUTING.md.", {}
        return some.popleft() if len(some) > 1 else some[0]

    with listening(reply) as server:
        yield server
