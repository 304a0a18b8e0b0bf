"""What a rule is, what it is given, and how it is called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, PyTree, where_rows
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.equations.distributions import Moments

Diagnostics = dict[str, Array]


class Uploads(NamedTuple):
    """What the server holds after a round of local training.

    Every array has the client axis first, except `round` and `class_statistics`.

    Attributes:
        prompts: What the clients trained, any pytree. For slots, a dict of `K` and `A`
            [client, block, component, width] and `P` [client, block, component, token, width].
        previous: The same, as the round started.
        histograms: Eq. 9, [client, block, component, real class]: each component's coefficient, summed over the
            client's images of a class. An image counts once, with its mean over the round's epochs.
            None if the method gathers no histograms.
        class_counts: Training images, [client, real class].
        active: Whether a client's upload arrived in this round, boolean [client].
        task_ids: Each client's task, as numbered in `results.json`, or -1 if it has none.
        round: The round, counted from 0 over the whole run.
        heads: The trained heads: `weight` [client, class of its task, width] and `bias` [client, class of its task].
        losses: Each client's mean loss over the round's steps.
        class_statistics: The server's `mean` and `variance` [real class, width] of the frozen features, and its
            `images` [real class]. None if the method gathers none.
        statistics: The answers to the rule's requests, by name.
        previous_heads: The heads as the round started.
    """

    prompts: PyTree
    previous: PyTree
    histograms: Array | None
    class_counts: Array
    active: Array
    task_ids: Array
    round: Array
    heads: PyTree = None
    losses: Array | None = None
    class_statistics: Moments | None = None
    statistics: dict[str, PyTree] | None = None
    previous_heads: PyTree = None

    @property
    def images(self) -> Array:
        """Each client's training images [client], or 0 if it is inactive."""
        return jnp.where(self.active, self.class_counts.sum(1), 0)

    @property
    def updates(self) -> PyTree:
        """`prompts` less `previous`."""
        return jax.tree.map(jnp.subtract, self.prompts, self.previous)


@dataclass(frozen=True)
class ClientModel:
    """One client's model, as a request or a penalty sees it. There is no client axis.

    Attributes:
        prompts, previous, head: As in `Uploads`. In a penalty they are those of the current step.
        round: As in `Uploads`.
        classes: The real class of each of the task's labels, one-hot [label, real class].
        previous_head: The head as the round started.
        progress: The share of the phase's rounds that came before this one.
        memory, means: By name, the client's entries for a built-in rule, and the means of all clients' entries.
    """

    prompts: PyTree
    previous: PyTree
    head: PyTree
    round: Array
    classes: Array
    _forward: Callable[..., Array]  # Of prompts, a batch and perhaps another head.
    previous_head: PyTree = None
    progress: Array | float = 0.0
    memory: Mapping[str, PyTree] = field(default_factory=dict)
    means: Mapping[str, PyTree] = field(default_factory=dict)

    def logits(self, batch: Any, prompts: PyTree = None, head: PyTree = None) -> Array:
        """[image, label], under the model's own prompts and head or the given ones. A label not in use gets -1e30."""
        heads = () if head is None else (head,)
        logits = self._forward(self.prompts if prompts is None else prompts, batch, *heads)
        return jnp.where(batch.class_mask, logits, -1e30)

    def features(self, batch: Any, prompts: PyTree = None) -> Array:
        """[image, width]: what the head reads, under the model's own prompts or the given ones."""
        has_linear_head = isinstance(self.head, dict) and self.head.keys() == {"weight", "bias"}
        if not (has_linear_head and jax.tree.leaves(self.prompts)):
            raise C2PromptError(
                "This rule reads the features under a linear head, so it needs a method that trains prompts or LoRA "
                "and such a head, as fed_lora and fed_coda do."
            )
        width = self.head["weight"].shape[-1]
        identity = {"weight": jnp.eye(width), "bias": jnp.zeros(width)}
        return self._forward(self.prompts if prompts is None else prompts, batch, identity)


class LocalTraining(NamedTuple):
    """One client's round. Each field is a pair of prompts and head."""

    received: PyTree
    trained: PyTree
    step_sizes: PyTree  # Each leaf's learning rate, times the number of steps.


@dataclass(frozen=True)
class ClientMemory:
    """An entry that each client keeps for a rule, between the rounds of a phase.

    Attributes:
        init: From a pair of prompts and head to the first entry.
        update: From the entry, the clients' mean or None, and a `LocalTraining` to the next entry.
        shares_mean: Whether clients send the changes of their entries, and are sent the mean of all entries.
        is_due: Whether the rule applies in a round.
    """

    init: Callable[[PyTree], PyTree]
    update: Callable[[PyTree, PyTree, LocalTraining], PyTree]
    shares_mean: bool = False
    needs_plain_sgd: bool = False
    is_due: Callable[[int], bool] = lambda round_number: True


OnClient = Callable[[ClientModel, Any], PyTree]


def _full_precision(round_number: int) -> int:
    return 32


@dataclass(frozen=True, eq=False)
class Rule:
    """A rule with memory. A plain function from `Uploads` to new prompts serves wherever a `Rule` does.

    Attributes:
        init: From uploads, of which only the shapes mean anything, to the state: a pytree of arrays.
        update: From `(uploads, state, key)` to `(prompts, state)` or `(prompts, state, diagnostics)`. In the place
            of prompts it may return the uploads, with other `prompts` and `heads`. Diagnostics are a dict of arrays.
        name: For messages and results.
        requests: Functions `(model, batch)`, whose sums over a client's images arrive as `uploads.statistics[name]`.
        penalties: Functions `(model, batch)`, a scalar or one value for each image, added to a client's loss.
        reads_histograms: If not, clients do not send them.
        on_client: Whether it only changes each client's own upload, so that the client could do it.
        bits: From a round to the bits in which a value of `prompts` is sent up.
        needs_one_model: Whether to refuse clients that start from different prompts, or have different classes.
        compares_uploads: Whether it has no meaning when the server sees only the clients' mean, as in a private run.
        memories: What a built-in rule has the clients remember.

    >>> def update(uploads, rounds, key):
    ...     return uploads.prompts, rounds + 1, {"rounds": rounds + 1}
    >>> counting = Rule(init=lambda uploads: 0, update=update)
    """

    init: Callable[[Uploads], PyTree]
    update: Callable[[Uploads, PyTree, Array], tuple[Any, ...]]
    name: str = field(default="", kw_only=True)
    requests: Mapping[str, OnClient] = field(default_factory=dict, kw_only=True)
    penalties: Mapping[str, OnClient] = field(default_factory=dict, kw_only=True)
    reads_histograms: bool = field(default=True, kw_only=True)
    on_client: bool = field(default=False, kw_only=True)
    bits: Callable[[int], int] = field(default=_full_precision, kw_only=True)
    needs_one_model: bool = field(default=False, kw_only=True)
    compares_uploads: bool = field(default=False, kw_only=True)
    memories: Mapping[str, ClientMemory] = field(default_factory=dict, kw_only=True)
    _recipe: Any = field(default=None, init=False, repr=False)  # Of a built-in: the call that made it.


Aggregator = Rule | Callable[[Uploads], PyTree]


def has_prompts_and_head(params: PyTree) -> bool:
    return isinstance(params, dict) and {"prompts", "head"} <= params.keys()


def prompts_and_head(params: PyTree) -> tuple[PyTree, PyTree]:
    """Trained parameters as a rule sees them. Any pytree but a dict of these two names is all prompts."""
    return (params["prompts"], params["head"]) if has_prompts_and_head(params) else (params, None)


def name_of(rule: Any) -> str:
    if isinstance(rule, Rule):
        return rule.name or name_of(rule.update)
    return name_of(rule.func) if isinstance(rule, partial) else str(getattr(rule, "__name__", type(rule).__name__))


def as_rule(rule: Any) -> Rule:
    """Takes a `Rule`, an object or a pair with `init` and `update`, or a plain function."""
    if isinstance(rule, Rule):
        return rule
    if hasattr(rule, "is_built_in_factory"):
        raise C2PromptError(f"{name_of(rule)} makes a rule when it is called. Write {name_of(rule)}().")
    if callable(rule) and not isinstance(rule, type):
        return Rule(no_state, lambda uploads, state, key: (rule(uploads), state), name=name_of(rule))
    if isinstance(rule, tuple) and len(rule) == 2 and all(map(callable, rule)):
        return Rule(*rule)
    if hasattr(rule, "init") and hasattr(rule, "update") and not isinstance(rule, type):
        return Rule(rule.init, rule.update, name=name_of(rule))
    raise C2PromptError(f"An aggregator must be a function of the uploads, or a Rule(init, update), but is {rule!r}.")


def no_state(uploads: Uploads) -> None:
    return None


def initial_state(rule: Aggregator, uploads: Uploads) -> PyTree:
    """A rule's state before its first round. None for a rule without memory."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), as_rule(rule).init(uploads))


def apply(
    rule: Aggregator, uploads: Uploads, state: PyTree = None, key: Array | None = None
) -> tuple[Uploads, PyTree, Diagnostics]:
    """Calls any rule as the server does. Returns the uploads with the new prompts, the state and the diagnostics.

    Without a state it starts afresh. An inactive client keeps its previous prompts.

    >>> import c2prompt_jax as c2
    >>> merged, _, diagnostics = apply(c2.aggregation.fedavg(), c2.testing.example_uploads())
    >>> bool((merged.prompts["P"][0] == merged.prompts["P"][1]).all()), list(diagnostics)
    (True, ['weights'])
    """
    state = initial_state(rule, uploads) if state is None else state
    returned = as_rule(rule).update(uploads, state, jax.random.key(0) if key is None else key)
    if type(returned) is not tuple or len(returned) not in (2, 3):
        raise C2PromptError("A rule's update must return (prompts, state) or (prompts, state, diagnostics).")
    result, next_state, diagnostics = returned[0], returned[1], returned[2] if returned[2:] else {}
    if not isinstance(diagnostics, Mapping) or not all(isinstance(name, str) for name in diagnostics):
        raise C2PromptError("A rule's diagnostics must be a dict from names to numbers or arrays.")
    prompts, heads = (result.prompts, result.heads) if isinstance(result, Uploads) else (result, uploads.heads)
    prompts = where_rows(uploads.active, _like(uploads.prompts, prompts, "uploads.prompts"), uploads.previous)
    return (
        uploads._replace(prompts=prompts, heads=_like(uploads.heads, heads, "uploads.heads")),
        _like(state, next_state, "the state that init gave", keep_kind=True),
        {name: jnp.asarray(value) for name, value in diagnostics.items()},
    )


def _like(wanted: PyTree, found: PyTree, what: str, keep_kind: bool = False) -> PyTree:
    """`found` in the dtypes of `wanted`, whose shapes it must have."""
    found_shapes, wanted_shapes = (jax.tree.map(lambda leaf: list(jnp.shape(leaf)), tree) for tree in (found, wanted))
    if found_shapes != wanted_shapes:
        raise C2PromptError(
            f"The aggregator must return the shapes of {what}, {wanted_shapes}, but returned {found_shapes}."
        )

    def cast(new: Array, old: Array) -> Array:
        if keep_kind and jnp.result_type(new).kind == "f" and jnp.result_type(old).kind in "biu":
            raise C2PromptError("The aggregator's state starts as whole numbers and becomes fractions. Start from 0.0.")
        return jnp.asarray(new, jnp.result_type(old))

    return jax.tree.map(cast, found, wanted)
