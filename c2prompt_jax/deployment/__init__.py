"""A run at real sites: the server's program, a site's program, and the Flower apps that start them."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from c2prompt_jax.base.errors import C2PromptError

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp


class Apps(NamedTuple):
    server: "ServerApp"
    client: "ClientApp"


def flower_apps(folder: str | os.PathLike[str]) -> Apps:
    """The `server` and `client` apps that run a config at real sites. `docs/sites.md` has the set-up.

    Args:
        folder: The Flower app's own, in which a config file that the run config names is looked for.
    """
    if find_spec("flwr") is None:
        raise C2PromptError('Real sites need Flower. In a clone, run: pip install ".[flower]"')
    from c2prompt_jax.deployment.apps import client_app, server_app

    return Apps(server_app(Path(folder)), client_app(Path(folder)))
