"""The `ServerApp` and the `ClientApp`. They import the engine late, since each message starts a new process."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context, Error, Message
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.exit import ExitCode, flwr_exit

from c2prompt_jax.backends.flower import messages, secure_sum
from c2prompt_jax.backends.flower.link import FlowerLink
from c2prompt_jax.backends.sites.link import Payload
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import audience

if TYPE_CHECKING:
    from c2prompt_jax.deployment.site import Site


def server_app(folder: Path) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        from c2prompt_jax.deployment.options import run_options, server_settings
        from c2prompt_jax.deployment.server import serve

        logging.getLogger("flwr").propagate = False  # Orbax gives the root logger a handler, which would repeat it.
        try:
            options = run_options(context.run_config)
            serve(FlowerLink(grid, context, options.timeout), server_settings(folder, options), options)
        except C2PromptError as error:
            print(f"Error: {error}", flush=True)
            flwr_exit(ExitCode.SERVERAPP_EXCEPTION, "The run stopped, for the reason above.")  # Without a traceback.

    return app


def client_app(folder: Path) -> ClientApp:
    app = ClientApp(mods=[_explaining_refusals])

    def site(payload: Payload, context: Context) -> "Site":
        from c2prompt_jax.deployment.options import node_options, run_options, site_settings
        from c2prompt_jax.deployment.site import Site

        options, node = run_options(context.run_config), node_options(context.node_config)
        return Site(site_settings(folder, options, node), node, options.secure_aggregation, payload)

    def reply(message: Message, context: Context, answer: Callable[["Site"], Payload]) -> Message:
        return Message(
            messages.content_of(answer(site(messages.payload_of(message.content), context))), reply_to=message
        )

    @app.query()
    def declare(message: Message, context: Context) -> Message:
        with audience():  # The site's log shows once how its images were read.
            return reply(message, context, lambda site: site.declare())

    @app.train(messages.WORK)
    def work(message: Message, context: Context) -> Message:
        return reply(message, context, lambda site: site.work())

    @app.train(mods=[secaggplus_mod])
    def add(message: Message, context: Context) -> Message:
        vector = site(secure_sum.read_order(message.content), context).add()
        return Message(secure_sum.content_to_mask(vector), reply_to=message)

    @app.evaluate()
    def test(message: Message, context: Context) -> Message:
        return reply(message, context, lambda site: site.test())

    return app


def _explaining_refusals(message: Message, context: Context, handle: Callable[[Message, Context], Message]) -> Message:
    try:
        return handle(message, context)
    except C2PromptError as error:
        print(f"This site cannot answer: {error}", flush=True)
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message)
