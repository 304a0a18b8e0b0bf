"""The server's end: it pushes messages to Flower's grid, and pulls the replies."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from flwr.app import Context, Message
from flwr.serverapp import Grid

from c2prompt_jax.backends.flower import secure_sum
from c2prompt_jax.backends.flower.messages import TYPES, content_of, failure_of, read_reply
from c2prompt_jax.backends.sites.link import Failure, Kind, Payload, Total

_SECONDS_BETWEEN_PULLS = 0.25


@dataclass(frozen=True)
class FlowerLink:
    grid: Grid
    context: Context
    timeout: float  # Seconds, for each message.

    def nodes(self, wanted: int = 0, patience: float = 0.0) -> list[int]:
        deadline = time.monotonic() + patience
        while len(nodes := sorted(self.grid.get_node_ids())) < wanted and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_PULLS)
        return nodes

    def exchange(self, kind: Kind, payloads: Mapping[int, Payload]) -> Iterator[tuple[int, Payload | Failure]]:
        messages = (Message(content_of(payload), node, TYPES[kind]) for node, payload in payloads.items())
        for node, reply in self._replies(messages):
            yield node, reply if isinstance(reply, Failure) else read_reply(reply)

    def add_securely(self, payloads: Mapping[int, Payload], length: int) -> Total:
        return secure_sum.add_up(self._replies, self.context, payloads, length)

    def _replies(self, messages: Iterable[Message]) -> Iterator[tuple[int, Message | Failure]]:
        """Unlike `Grid.send_and_receive`, this hands on each reply as it arrives, which matters for whole models."""
        waiting = {}
        for message in messages:
            message.metadata.ttl = self.timeout  # So that a site that returns does not work on what nobody waits for.
            if identity := next(iter(self.grid.push_messages([message])), None):
                waiting[identity] = message.metadata.dst_node_id
            else:
                yield message.metadata.dst_node_id, Failure("the SuperLink did not take the message to it")
        deadline = time.monotonic() + self.timeout
        while waiting and time.monotonic() < deadline:
            for reply in self.grid.pull_messages(list(waiting)):
                if (node := waiting.pop(reply.metadata.reply_to_message_id, None)) is not None:
                    yield node, failure_of(reply) if reply.has_error() else reply
            time.sleep(_SECONDS_BETWEEN_PULLS if waiting else 0)
        for node in waiting.values():
            yield node, Failure(f"it did not answer within {self.timeout:g} s")
