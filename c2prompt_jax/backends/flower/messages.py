"""A payload as the content of a Flower message: a record with JSON, and a record of arrays."""

import json

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from c2prompt_jax.backends.sites.link import Failure, Payload
from c2prompt_jax.base.text import printable

WORK = "request"  # The action of plain work. Flower's secure aggregation takes the training messages that have none.
TYPES = {"declare": "query", "work": f"train.{WORK}", "test": "evaluate"}

_LONGEST_REASON = 600


def content_of(payload: Payload) -> RecordDict:
    arrays = ArrayRecord({str(index): Array(array) for index, array in enumerate(payload.arrays)})
    return RecordDict({"text": ConfigRecord({"json": json.dumps(payload.text)}), "arrays": arrays})


def payload_of(content: RecordDict) -> Payload:
    arrays = content.array_records["arrays"]
    text = dict(json.loads(str(content.config_records["text"]["json"])))
    return Payload(text, [arrays[str(index)].numpy() for index in range(len(arrays))])


def read_reply(message: Message) -> Payload | Failure:
    try:
        return payload_of(message.content)
    except Exception:  # A site may send anything, and that must cost only its own part.
        return Failure("its reply cannot be read")


def failure_of(message: Message) -> Failure:
    return Failure(printable(message.error.reason or "it failed")[:_LONGEST_REASON].rstrip("."))
