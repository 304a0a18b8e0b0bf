"""Drives Flower's SecAgg+, which is written for its strategies, to add up one vector from each site."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import Code, FitIns, FitRes, Status, bytes_to_ndarray, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common import recorddict_compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow, constant

from c2prompt_jax.backends.flower import fixed_point
from c2prompt_jax.backends.sites.link import Failure, Payload, Total
from c2prompt_jax.base.messages import library_logs_from

Send = Callable[[Iterable[Message]], Iterator[tuple[int, Message | Failure]]]

_MODULUS = 2**48  # Room for the digits of 262,144 sites.


def add_up(send: Send, context: Context, payloads: Mapping[int, Payload], length: int) -> Total:
    """More than half of the sites that are asked, and at least two, must stay to the end."""
    fewest, failures = max(2, len(payloads) // 2 + 1), dict[int, Failure]()
    while len(remaining := {node: each for node, each in payloads.items() if node not in failures}) >= fewest:
        grid, strategy = _WatchedGrid(send, length), _OneSum(remaining)
        with library_logs_from(logging.CRITICAL, "flwr"), suppress(_LostBeforeMaskingError):
            _run_protocol(grid, strategy, context, fewest)
        if strategy.mean is not None:
            lost = {node: failure for node, failure in grid.failures.items() if node not in grid.contributors}
            total = fixed_point.from_digits(np.round(strategy.mean * len(grid.contributors)))
            return Total(total, failures | lost, grid.masked_bytes)
        failures |= grid.failures
        if grid.masked_bytes or not grid.failures:  # A second sum over fewer sites could show one site's vector.
            break
    too_few = Failure(f"secure aggregation needs {fewest} sites to finish, and fewer did")
    return Total(None, dict.fromkeys(payloads, too_few) | failures, 0)


def read_order(content: RecordDict) -> Payload:
    order = recorddict_compat.recorddict_to_fitins(content, keep_input=True)
    return Payload(json.loads(str(order.config["json"])), parameters_to_ndarrays(order.parameters))


def content_to_mask(vector: np.ndarray) -> RecordDict:
    result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters([fixed_point.to_digits(vector)]), 1, {})
    return recorddict_compat.fitres_to_recorddict(result, keep_input=True)


def _run_protocol(grid: Any, strategy: "_OneSum", context: Context, fewest: int) -> None:
    legacy = LegacyContext(context, strategy=strategy)
    legacy.state = RecordDict(
        {
            constant.MAIN_CONFIGS_RECORD: ConfigRecord({constant.Key.CURRENT_ROUND: 1}),
            constant.MAIN_PARAMS_RECORD: ArrayRecord(),
        }
    )
    # Every site shares its keys with every other. With these ranges and weights, quantising changes no digit.
    workflow = SecAggPlusWorkflow(
        num_shares=1.0,
        reconstruction_threshold=fewest,
        max_weight=1.0,
        clipping_range=float(fixed_point.LARGEST_DIGIT),
        quantization_range=2 * fixed_point.LARGEST_DIGIT,
        modulus_range=_MODULUS,
    )
    try:
        workflow(grid, legacy)
    except (KeyError, ValueError, TypeError, IndexError):  # A site sent keys or shares that make no sense.
        strategy.mean = None


class _OneSum(FedAvg):
    def __init__(self, payloads: Mapping[int, Payload]) -> None:
        super().__init__()
        self._payloads = payloads
        self.mean: np.ndarray | None = None

    def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> list[Any]:
        no_grid: Any = None
        return [
            (GridClientProxy(node, no_grid, 0), FitIns(ndarrays_to_parameters(arrays), {"json": json.dumps(text)}))
            for node, (text, arrays) in self._payloads.items()
        ]

    def aggregate_fit(self, server_round: int, results: list[Any], failures: list[Any]) -> tuple[None, dict[str, Any]]:
        (self.mean,) = parameters_to_ndarrays(results[0][1].parameters)
        return None, {}


class _LostBeforeMaskingError(Exception):
    """Flower would ask for that site's key shares, which nobody has. Nothing is masked yet, so the rest start again."""


class _WatchedGrid:
    """Stands for the grid, and turns a reply of the wrong shape into a dropout."""

    def __init__(self, send: Send, length: int) -> None:
        self._send, self._shapes = send, [(1,), fixed_point.shape_of_digits(length)]
        self.failures, self.contributors, self.masked_bytes = dict[int, Failure](), set[int](), 0

    def send_and_receive(self, messages: list[Message], timeout: float | None) -> list[Message]:
        stage, sound = messages[0].content.config_records[RECORD_KEY_CONFIGS][Key.STAGE], []
        for node, reply in self._send(messages):
            if isinstance(reply, Failure):
                self.failures[node] = reply
            elif stage == Stage.COLLECT_MASKED_VECTORS and not self._admit(node, reply):
                self.failures[node] = Failure("its reply has other shapes than were asked for")
            else:
                sound.append(reply)
        if self.failures and stage in (Stage.SETUP, Stage.SHARE_KEYS):
            raise _LostBeforeMaskingError
        return sound

    def _admit(self, node: int, reply: Message) -> bool:
        try:
            encoded: Any = reply.content.config_records[RECORD_KEY_CONFIGS][Key.MASKED_PARAMETERS]
            masked = list(map(bytes_to_ndarray, encoded))
        except Exception:  # A site may send anything, and that must cost only its own part.
            return False
        if [(array.shape, array.dtype) for array in masked] != [(shape, np.int64) for shape in self._shapes]:
            return False
        self.contributors.add(node)
        self.masked_bytes += sum(array.nbytes for array in masked)
        return True
