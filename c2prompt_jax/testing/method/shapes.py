"""What a method's state, uploads and losses must look like."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.shapes import example_batch, one_client
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.methods import Batch
from c2prompt_jax.methods.requests import Minimise, Request
from c2prompt_jax.testing.method.findings import by_path, located

_EXAMPLES = 11  # The size of no other axis.
_WITHOUT_CLIENT_AXIS = ("round", "class_statistics")


def check_first_state(state: PyTree, init: Any) -> None:
    for path, leaf in by_path(state, "state").items():
        if not isinstance(leaf, np.ndarray | np.generic | jax.Array):
            problem = f"is of type {type(leaf).__name__}. Use arrays, in dicts, tuples or a `methods.pytree`"
        elif jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            problem = "is a random key. Draw from federation.key(purpose, now.number) instead"
        elif leaf.dtype != (restored := jax.dtypes.canonicalize_dtype(leaf.dtype)):
            problem = f"is {leaf.dtype}, and would come back as {restored}. Cast it with astype"
        else:
            continue
        raise C2PromptError(f"The state from {located(init)} cannot be saved and restored: {path} {problem}.")
    require_finite(state, "state", init)


def check_next_state(state: PyTree, first: PyTree, hook: Any) -> None:
    found, wanted = _outline(state, "state"), _outline(first, "state")
    remedy = "Have init make room for the whole run, and keep its structure, shapes and dtypes."
    for path in wanted | found:
        if found.get(path) != wanted.get(path):
            before, after = wanted.get(path, "absent"), found.get(path, "absent")
            raise C2PromptError(f"{located(hook)} changes {path} from {before} to {after}. {remedy}")
    trees: list[Any] = [jax.tree.structure(first), jax.tree.structure(state)]
    if trees[0] != trees[1]:
        raise C2PromptError(f"{located(hook)} changes the state from {trees[0]} to {trees[1]}. {remedy}")
    require_finite(state, "state", hook)


def check_result_of_train(result: Any, clients: int, train: Any) -> None:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Uploads)):
        raise C2PromptError(f"{located(train)} must return (state, uploads). methods.uploads_of makes the uploads.")
    uploads = result[1]
    by_client = {name: value for name, value in uploads._asdict().items() if name not in _WITHOUT_CLIENT_AXIS}
    _require_client_axis(by_client, "uploads", clients, f"{located(train)} gives")
    trained, previous = (jax.tree.map(np.shape, tree) for tree in (uploads.prompts, uploads.previous))
    if str(trained) != str(previous):
        raise C2PromptError(
            f"{located(train)} gives uploads.prompts the shapes {trained}, but uploads.previous {previous}. "
            "`previous` must be the same prompts as the round started."
        )


def check_request(request: Request, backbone: Backbone, hook: Any) -> None:
    """`request` has arrays in the place of its markers."""
    asks = f"For {request.purpose!r}, {located(hook)} gives the clients"
    _require_client_axis(request.values(request.BY_CLIENT), "", len(request.who), asks)
    if not isinstance(request, Minimise):
        return

    def terms(backbone: Backbone, params: PyTree, own: PyTree, one: Batch) -> Any:
        batch = one.only(jnp.zeros(_EXAMPLES, int))
        batch = batch._replace(targets=request.objective.teach(backbone, params, own, batch))
        return request.objective.terms(backbone, params, own, batch)

    batch = example_batch(backbone.architecture, request.now.class_counts.shape[1], 1, request.views)
    result = jax.eval_shape(terms, backbone, *one_client((request.params, request.own)), batch)
    where = located(request.objective.terms)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict) and result[0]):
        raise C2PromptError(f"{where} must return a dict of named losses and a tally, which may be None.")
    for name, term in result[0].items():
        if term.shape != (_EXAMPLES,):
            raise C2PromptError(
                f"{where} gives the term {name!r} the shape {list(term.shape)} for {_EXAMPLES} images. "
                "Give one loss for each image, [B], and broadcast a penalty that all share. The engine takes the mean."
            )


def require_finite(tree: PyTree, root: str, source: Any) -> None:
    for path, leaf in by_path(tree, root).items():
        if not np.isfinite(np.asarray(leaf, float)).all():
            raise C2PromptError(
                f"{path} is not finite after {located(source)}. Guard any division by a count of images or clients, "
                "which is 0 for a class that a client lacks, and for a client that is empty or did not answer."
            )


def _require_client_axis(tree: PyTree, root: str, clients: int, source: str) -> None:
    for path, leaf in by_path(tree, root).items():
        if np.shape(leaf)[:1] != (clients,):
            raise C2PromptError(
                f"{source} {path} in the shape {list(np.shape(leaf))}. "
                f"It needs the client axis first, with a row for each of the {clients} clients, active or not."
            )


def _outline(tree: PyTree, root: str) -> dict[str, str]:
    return {
        path: f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__
        for path, leaf in by_path(tree, root).items()
    }
