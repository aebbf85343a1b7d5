"""Starting the server: every input is checked, and the port taken, before the model loads."""

import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

import uvicorn

from hetrlhf.api.opening import Precision, Run, about_run, open_run, require_preferences
from hetrlhf.errors import InputError
from hetrlhf.feedback.io.sources import Source
from hetrlhf.feedback.read import read_feedback, require_kind
from hetrlhf.serve.access import Access
from hetrlhf.serve.app import make_app
from hetrlhf.serve.labelling import Collecting, Learning
from hetrlhf.serve.pool import Pool
from hetrlhf.serve.rewards import Rewards
from hetrlhf.serve.store import Store

TOKEN_VARIABLE = "HETRLHF_TOKEN"
DEFAULT_STORE = "labels.sqlite"
_SHORTEST_TOKEN = 16


def serve(
    run: Run | None = None,
    pool: Source | None = None,
    store: str | Path | None = None,
    *,
    invite: Sequence[str] = (),
    host: str = "127.0.0.1",
    port: int = 8000,
    columns: Mapping[str, str] | None = None,
    precision: Precision = "auto",
) -> None:
    """Serve a run's rewards, ask people about a pool of responses, or both, until the process is stopped."""
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_urlsafe(24)
    if len(token) < _SHORTEST_TOKEN:
        raise InputError(f"{TOKEN_VARIABLE} needs at least {_SHORTEST_TOKEN} characters")
    if pool is None and (run is None or invite):
        raise InputError("give a run to serve, or a pool of responses (--pool), which inviting people needs")
    if run is not None:
        _require_servable(run, pool, store)
    offered = None
    if pool is not None:
        require_kind(
            feedback := read_feedback(pool, columns, responses_only=True),
            ("comparisons", "demonstrations"),
            "a pool",
        )
        offered, store = Pool(feedback), store or DEFAULT_STORE
    with _listening(host, port) as listener:
        access = Access(token, kept := Store(store))
        rewards = None if run is None else Rewards(open_run(run, precision), kept, offered)
        labelling = None
        if offered:
            labelling = Learning(offered, kept, rewards) if rewards else Collecting(offered, kept)
        address = f"http://{host}:{listener.getsockname()[1]}"
        lines = [f"Serving on {address}; the routes are at {address}/docs"]
        lines += [f"Owner's token: {f'as in {TOKEN_VARIABLE}' if os.environ.get(TOKEN_VARIABLE) else token}"]
        lines += [f"For OpenRLHF: {address}/get_reward?key={access.scoring_key}"] * bool(rewards)
        lines += [f"Answers are kept in {store}"] * bool(store)
        lines += [f"{name}: {address}/label#{kept.new_link(name)}" for name in invite]
        print("\n".join(lines), flush=True)
        # An access log would hold the ids and the scoring key.
        config = uvicorn.Config(make_app(access, rewards, labelling), log_level="warning", access_log=False)
        uvicorn.Server(config).run([listener])


def _require_servable(run: Run, pool: Source | None, store: str | Path | None) -> None:
    about = about_run(run) if pool is None and store is None else require_preferences(run, "ask")
    if about.get("features"):
        raise InputError(
            f"{run}: it reads '{next(iter(about['features']))}' from a table, so it cannot be served"
        )
    if about.get("checkpoint") and store is not None and pool is None:
        raise InputError(
            f"{run}: a checkpoint needs a pool, whose texts show in which ways people may differ"
        )


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # or each reply would wait 40 ms
    return listener
