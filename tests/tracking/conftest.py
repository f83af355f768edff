import os
import threading

import pytest

from posemb.tracking import client
from tests.tracking.server import KEY, Server


def _forget_session():
    """The client reads its environment once."""
    client.imported().teardown()
    client.check_login.cache_clear()


@pytest.fixture
def server(monkeypatch, tmp_path_factory):
    """Points the real client at a stand-in, and shuts every other way out that its source has."""
    _forget_session()
    home = tmp_path_factory.mktemp("home")
    for name in os.environ:
        if name.startswith(("WANDB_", "KUBERNETES_", "KAGGLE_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    with Server() as server:
        for name, value in {
            "HOME": home,
            "NETRC": home / "netrc",
            **{f"WANDB_{name}_DIR": home / name for name in ("CACHE", "CONFIG", "DATA")},
            "WANDB_BASE_URL": server.url,
            "WANDB_API_KEY": KEY,
            "WANDB_ERROR_REPORTING": "false",  # and telemetry
            # The machine's statistics may ask a TPU's port and a cloud's metadata address.
            "WANDB__DISABLE_STATS": "true",
            "WANDB__DISABLE_META": "true",
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": server.url,
        }.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        _forget_session()
        server.shutdown()
    assert not server.unknown
