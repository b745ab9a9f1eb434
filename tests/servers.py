"""Real servers on loopback, for as long as a test needs them."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx


@contextmanager
def served(*command, **environment):
    """Runs a Python command with ``--port``. Once it is healthy, yields it and a client."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [sys.executable, *command, "--port", str(port)]
    options = {"timeout": 300, "trust_env": False, "limits": httpx.Limits(max_connections=None)}
    with (
        subprocess.Popen(arguments, env=os.environ | environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client,
    ):
        try:
            while not is_healthy(client):
                assert process.poll() is None, "the server did not start"
                time.sleep(0.1)
            yield process, client
        finally:
            process.kill()


def is_healthy(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))
