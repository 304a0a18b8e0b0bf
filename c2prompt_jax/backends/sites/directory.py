"""Asks nodes which sites they are, and what they hold."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from c2prompt_jax.backends.sites.link import Failure, Link, Payload
from c2prompt_jax.backends.sites.roster import Collection
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note, some
from c2prompt_jax.base.text import canonical, printable


class Declaration(NamedTuple):
    collections: list[Collection]
    hardware: str

    @classmethod
    def parse(cls, reply: Payload | Failure) -> "Declaration | Failure":
        if isinstance(reply, Failure):
            return reply
        try:
            found = cls(list(map(Collection.parse, reply.text["collections"])), printable(reply.text["hardware"])[:200])
        except (C2PromptError, KeyError, TypeError, AttributeError) as error:
            return Failure(f"its declaration cannot be read ({printable(str(error))[:200]})")
        if len({collection.site for collection in found.collections}) != 1:
            return Failure("its declaration does not name one site")
        return found

    @property
    def site(self) -> str:
        return self.collections[0].site


@dataclass
class Directory:
    """Knows the node of each site that is connected. `terms` are what every site must share with the server."""

    link: Link
    terms: dict[str, Any]
    nodes: dict[str, int] = field(default_factory=dict)  # By site.
    failed: set[int] = field(default_factory=set)  # Nodes that gave no declaration.

    def enrol(self, count: int, patience: float) -> list[Declaration]:
        """Before the first round, when every site that is connected must be able to take part."""
        if len(nodes := self.link.nodes(count, patience)) < count:
            raise C2PromptError(
                f"Only {len(nodes)} of {count} sites connected within {patience:g} s. "
                "Start the others, or lower `sites` in the run config."
            )
        replies = self._declarations(nodes)
        failures = [f"Node {node}: {each.reason}." for node, each in replies.items() if isinstance(each, Failure)]
        if failures:
            raise C2PromptError("\n  ".join([f"{len(failures)} of {len(nodes)} sites cannot take part:", *failures]))
        declarations = {node: each for node, each in replies.items() if isinstance(each, Declaration)}
        names = Counter(canonical(each.site) for each in declarations.values())
        if twice := [name for name, times in names.items() if times > 1]:
            raise C2PromptError(f"Several nodes are called {some(twice)}. Give each its own `name` in its node config.")
        self.nodes = {each.site: node for node, each in declarations.items()}
        return list(declarations.values())

    def look_for(self, sites: Iterable[str], patience: float = 0.0) -> None:
        """Forgets the nodes that have gone. If any of `sites` then has none, asks the unknown nodes who they are.

        A node that hangs would cost a timeout each time, so one that has failed is asked again only with `patience`.
        """
        sites = set(sites)
        connected = self.link.nodes(len(sites), patience)
        self.nodes = {site: node for site, node in self.nodes.items() if node in connected}
        if sites <= self.nodes.keys():
            return
        unknown = set(connected) - set(self.nodes.values()) - (set() if patience else self.failed)
        for node, found in self._declarations(unknown).items():
            if isinstance(found, Failure):
                self.failed.add(node)
                note(f"Node {node} cannot take part: {found.reason}.")
            elif self.nodes.setdefault(found.site, node) == node and found.site not in sites:
                note(f"Site {found.site} is not in this run's plan. It can join a run that continues this one.")

    def _declarations(self, nodes: Iterable[int]) -> dict[int, Declaration | Failure]:
        replies = self.link.exchange("declare", dict.fromkeys(nodes, Payload({"terms": self.terms}, [])))
        return {node: Declaration.parse(reply) for node, reply in replies}
