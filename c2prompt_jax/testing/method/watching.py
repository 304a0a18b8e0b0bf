"""Stands between the server and a method, to see what each of its functions asks and returns."""

from dataclasses import dataclass, field
from typing import Any

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.backends.memory import initial_memory
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.methods import Clients, Method, Round
from c2prompt_jax.methods.requests import Backend, Minimise, OverImages, Reply, Request
from c2prompt_jax.testing.method import shapes
from c2prompt_jax.testing.method.findings import located
from c2prompt_jax.testing.method.probes import resolved, switchable


@dataclass
class WatchedMethod:
    """Serves a `Server` in the place of the method.

    Attributes:
        first_state: Has the shapes that every state must have.
        traces_requests: Whether to check the shapes of requests and of their losses, which takes a while.
        requests: Those that read images, each with the function that made it.
    """

    method: Method
    first_state: PyTree
    traces_requests: bool = False
    requests: list[tuple[OverImages | Minimise, Any]] = field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.method, name)

    def start_phase(self, state: PyTree, now: Round, clients: Clients) -> PyTree:
        hook = self.method.start_phase
        return self._checked(hook(state, now, self._watch(clients, hook)), hook)

    def train(self, state: PyTree, now: Round, clients: Clients) -> tuple[PyTree, Uploads]:
        hook = self.method.train
        result = hook(state, now, self._watch(clients, hook))
        shapes.check_result_of_train(result, len(now.active), hook)
        return self._checked(result[0], hook), result[1]

    def commit(self, state: PyTree, now: Round, uploads: Uploads) -> PyTree:
        return self._checked(self.method.commit(state, now, uploads), self.method.commit)

    def before_testing(self, state: PyTree, now: Round, clients: Clients) -> PyTree:
        hook = self.method.before_testing
        return self._checked(hook(state, now, self._watch(clients, hook)), hook)

    def end_phase(self, state: PyTree, now: Round, clients: Clients) -> PyTree:
        hook = self.method.end_phase
        return self._checked(hook(state, now, self._watch(clients, hook)), hook)

    def ask(self, backend: Backend, request: Request, hook: Any) -> Reply:
        request = switchable(request)
        if isinstance(request, OverImages | Minimise):
            if self.traces_requests:
                shapes.check_request(resolved(request, initial_memory(self.method)), self.federation.backbone, hook)
            self.requests.append((request, hook))
        try:
            return backend.answer(request)
        except C2PromptError as error:
            if not (isinstance(request, Minimise) and "is not finite" in str(error)):
                raise
            raise C2PromptError(
                f"{str(error).partition('. ')[0]}. In {located(request.objective.terms)}, look for the root or "
                "logarithm of zero, and for a division by batch.mask.sum(): a micro-batch may be all padding. "
                "If it diverges instead, lower train.learning_rate in `fields`."
            ) from error

    def _watch(self, clients: Clients, hook: Any) -> Clients:
        # Here a request still has its markers, such as `Rows`. The server's backend never sees them.
        clients._backend = _Redirected(self, clients._backend, hook)
        return clients

    def _checked(self, state: PyTree, hook: Any) -> PyTree:
        shapes.check_next_state(state, self.first_state, hook)
        return state


@dataclass(frozen=True)
class _Redirected:
    watcher: WatchedMethod
    backend: Backend
    hook: Any

    def answer(self, request: Request) -> Reply:
        return self.watcher.ask(self.backend, request, self.hook)
