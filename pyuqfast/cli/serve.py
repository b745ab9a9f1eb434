"""``pyuqfast serve``"""

import os
import signal
import socket
import sys
from typing import Annotated

from typer import Option

from pyuqfast import _checks
from pyuqfast.cli import flags
from pyuqfast.cli.shared_options import Shared
from pyuqfast.options import Deciding, Sampling

API_KEY_VARIABLE = "PYUQFAST_API_KEY"
_BODY_BYTES = 1 << 20
_BODY_BYTES_WITH_IMAGES = 32 << 20


@flags.with_shared
def serve(
    shared: Shared,
    host: Annotated[str, Option(help="0.0.0.0 opens the server to other machines.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes any free port.")] = 8000,
    max_queue: Annotated[int, Option(help="Requests held at once. More get a 429.")] = 256,
    max_body_bytes: Annotated[
        int | None,
        Option(help="A larger body gets a 413. Default: 1 MiB, or 32 if the model sees."),
    ] = None,
    check: Annotated[
        bool, Option("--check", help="Give a chat the model's ordinary reply, and the check of it.")
    ] = False,
    served_model_name: Annotated[
        list[str] | None, Option(help="A name for the model, in place of its own. Repeatable.")
    ] = None,
) -> None:
    """Serve /v1/ask, /v1/check, /v1/score, OpenAI's chat API and the two APIs for decisions.

    If $PYUQFAST_API_KEY is set, they need it.
    """
    _checks.installed("serve", "fastapi", "uvicorn", "prometheus_client")
    _checks.whole_number("--port", port, 0, 65535)
    _checks.whole_number("--max-queue", max_queue, 1)
    if max_body_bytes is not None:
        _checks.whole_number("--max-body-bytes", max_body_bytes, 1)
    key = os.environ.get(API_KEY_VARIABLE)
    if key is not None and not (key := key.strip()):
        raise ValueError(f"{API_KEY_VARIABLE} is empty: give it a key, or unset it.")
    with _bound(host, port) as listener:  # before the slow load, since the port may be taken
        shared = shared.with_fitted_settings()
        pipeline = shared.pipeline()
        import uvicorn

        from pyuqfast.serving.app import create_app
        from pyuqfast.serving.service import Config

        eyes = pipeline.method.members[0].prompter.eyes
        usual_bytes = _BODY_BYTES_WITH_IMAGES if eyes and eyes.may_see else _BODY_BYTES
        config = Config(
            sampling=shared.keywords(Sampling, Deciding),
            max_queue=max_queue,
            max_body_bytes=max_body_bytes or usual_bytes,
            api_key=key,
            checks=check,
            names=tuple(served_model_name or ()),
        )
        server = uvicorn.Server(uvicorn.Config(create_app(pipeline, config), log_level="warning"))
        # uvicorn drains and then raises the signal again, which would end us with an error.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        listener.listen()
        address = f"[{host}]" if ":" in host else host
        url = f"http://{address}:{listener.getsockname()[1]}"
        print(f"Serving at {url} (documentation: {url}/docs)", file=sys.stderr, flush=True)
        server.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    # asyncio turns off Nagle's delay only for a socket that names its protocol.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        advice = "choose another --host or --port"
        raise ValueError(f"Cannot listen on {host}:{port} ({error.strerror}): {advice}.") from None
    return listener
