"""Methods × seeds × values of any config fields, each in a work directory of its own."""

import inspect
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.machine import plain_failures
from c2prompt_jax.base.messages import audience, say
from c2prompt_jax.base.reuse import reusing
from c2prompt_jax.config import digest_of, fields_in, flatten, get_config, resolve, set_field
from c2prompt_jax.config.fingerprints import describe_choice, describe_method
from c2prompt_jax.config.resolving import method_name
from c2prompt_jax.methods import Method, find, register
from c2prompt_jax.runner.experiment import IN_MEMORY, Data, settings_for
from c2prompt_jax.runner.preparation import check_data_settings
from c2prompt_jax.runner.results import Result
from c2prompt_jax.runner.run import run
from c2prompt_jax.store.documents import CELL_FILE, write_cell
from c2prompt_jax.store.workdir import InUseError, Workdir
from c2prompt_jax.study.method_files import MethodLoader, names_a_file

_MOST_CELLS = 10_000

Source: TypeAlias = str | os.PathLike[str] | ConfigDict | Callable[..., ConfigDict]


@dataclass(frozen=True)
class Cell:
    """One run of a sweep. It has a `result` or an `error`, or neither while it runs or if another shard runs it."""

    workdir: Path
    config: ConfigDict = field(repr=False)
    result: Result | None = None
    error: str | None = None


@dataclass(frozen=True)
class Grid:
    """The arguments of `sweep` that say which runs there are."""

    config: Source
    methods: Sequence[Any] | None = None
    seeds: Sequence[Any] | None = None
    vary: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)


def sweep(
    config: Source,
    workdir: str | os.PathLike[str],
    *,
    methods: Sequence[Any] | None = None,
    seeds: Sequence[int] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    fields: Mapping[str, Any] | None = None,
    shard: tuple[int, int] = (0, 1),
    data: Data = None,
    callback: Callable[..., Any] | None = None,
) -> list[Cell]:
    """Runs every combination, in a folder of `workdir` each. The same call resumes, and skips what is finished.

    A run that fails is listed, and the others go on.

    Args:
        config: A config's name or file, or a function from a method to a config. Without `methods`, also a config.
        methods: Names, classes of your own, or `"my_file.py:my_method"`, which runs that file and takes the method
            with that `Settings.name` or class name.
        seeds: Values of the config's `seed`.
        vary: The values of each dotted field. A method or rule that lacks a field runs once without it.
        fields: Values for all runs.
        shard: `(i, n)` takes every n-th run from the i-th on, counting from 0, for one job of an array.
        data: As for `run`.
        callback: As for `run`, `callback(round_number, figures)`. If it has a parameter named `cell`, it also gets
            the `Cell` of the run that is reporting.
    """
    return run_grids([Grid(config, methods, seeds, vary or {}, fields or {})], workdir, shard, data, callback)


def run_grids(
    grids: list[Grid],
    workdir: str | os.PathLike[str],
    shard: tuple[int, int],
    data: Data = None,
    callback: Callable[..., Any] | None = None,
) -> list[Cell]:
    callback_for = _callback_by_cell(callback)
    if not 0 <= shard[0] < shard[1]:
        raise C2PromptError(
            f"The shard is {shard[0]} of {shard[1]}, but shards count from 0 to one below their number."
        )
    cells = plan_cells(grids, workdir, data)
    for cell in cells:
        if not (cell.workdir / CELL_FILE).exists():
            _write_cell(cell, data)
    in_shard = range(shard[0], len(cells), shard[1])
    with audience(resolve(cells[0].config).runtime.quiet), reusing():
        for position, index in enumerate(in_shard, 1):
            say(f"\n[{position} of {len(in_shard)}] {cells[index].workdir.name}")
            cells[index] = _run_cell(cells[index], data, callback_for(cells[index]))
        failed = [cell for cell in cells if cell.error]
        say(f"\n{len(in_shard) - len(failed)} of {len(in_shard)} runs have finished, in {cells[0].workdir.parent}")
        for cell in failed:
            say(f"Failed: {cell.workdir.name}: {cell.error}")
    return cells


def plan_cells(grids: list[Grid], workdir: str | os.PathLike[str], data: Data = None) -> list[Cell]:
    """Checks every config, so that a mistake shows before the first run."""
    root, cells = Workdir(workdir).path, dict[str, Cell]()
    grids, user_methods = _with_loaded_methods(grids)
    configs = [pair for grid in grids for pair in _configs(grid)]
    for user_method in user_methods:  # A config file may since have registered another class under the same name.
        register(user_method)
    planned = [(config, varied, settings_for(config, None, data)) for config, varied in configs]
    paths = {
        Path(path).expanduser().resolve()
        for *_, each in planned
        for path in (each.data.path, each.backbone.name, each.origin.workdir)
        if path
    }
    names = Counter(path.name for path in paths)

    def name_path(path: Path) -> str:
        """A path's last part, unless that is ambiguous. Jobs may keep their copies of the data in different places."""
        return path.resolve().name if names[path.resolve().name] == 1 else str(path.resolve())

    for config, varied, settings in planned:
        if settings.data.name != IN_MEMORY:
            check_data_settings(settings)
        method, values = settings.method.name, flatten(settings.to_dict())
        code = describe_choice(settings.aggregator), describe_method(method)
        digest = digest_of(settings, name_path, method=method, scenario=settings.scenario.name, code=code)
        parts = [f"{name.rpartition('.')[2]}={values[name]}" for name in varied]
        label = re.sub(r"[^A-Za-z0-9=.-]+", "_", "-".join([method, *parts]))[:100]
        cells.setdefault(digest, Cell(root / f"{label}-seed{settings.seed}-{digest}", config))
    # A run keeps its folder when a later sweep varies other fields, and would have named it otherwise.
    existing = {file.parent.name.rpartition("-")[2]: file.parent for file in root.glob(f"*/{CELL_FILE}")}
    return [Cell(existing.get(digest, cell.workdir), cell.config) for digest, cell in cells.items()]


def _with_loaded_methods(grids: list[Grid]) -> tuple[list[Grid], list[type[Method]]]:
    """The grids with a class in the place of each `FILE:METHOD`, and all the method classes that they then list."""
    loader, by_name = MethodLoader(), dict[str, tuple[type[Method], Any]]()

    def loaded(given: Any) -> Any:
        method = loader.load(given) if names_a_file(given) else given
        if isinstance(method, type):
            name = method_name(method)
            first, first_given = by_name.setdefault(name, (method, given))
            if first is not method:
                raise C2PromptError(
                    f"The methods {first_given} and {given} are both named {name}, so their runs could not be told "
                    "apart. Give one of them another Settings.name."
                )
        return method

    grids = [
        grid if grid.methods is None else replace(grid, methods=list(map(loaded, _listed(grid.methods, "methods"))))
        for grid in grids
    ]
    return grids, [method for method, _ in by_name.values()]


def _configs(grid: Grid) -> Iterable[tuple[ConfigDict, list[str]]]:
    """Each run's config, with the names of the varied fields that apply to it."""
    vary = {name: _listed(values, name) for name, values in grid.vary.items()}
    if "method.name" in vary:
        raise C2PromptError("A method brings settings of its own, so list the methods as `methods`, not in `vary`.")
    if same := [name for name in vary if name.startswith("runtime.") or name == "evaluation.references"]:
        raise C2PromptError(f"{same[0]} makes no other experiment, so it cannot be varied. Run a sweep for each value.")
    if (grid.seeds is not None) + ("seed" in vary) + ("seed" in grid.fields) > 1:
        raise C2PromptError("The seeds are given twice. List them once, as `seeds`.")
    seeds = vary.pop("seed", None) if grid.seeds is None else _listed(grid.seeds, "seeds")
    methods = [None] if grid.methods is None else _listed(grid.methods, "methods")
    if (count := math.prod(map(len, [seeds or [0], methods, *vary.values()]))) > _MOST_CELLS:
        raise C2PromptError(f"This sweep has {count:,} runs, and the limit is {_MOST_CELLS:,}.")
    scenarios = vary.get("scenario.name", [grid.fields.get("scenario.name")])
    bases = [{scenario: _base_config(grid.config, method, scenario) for scenario in scenarios} for method in methods]
    made, known = [], set()
    # Seeds change slowest, so that an unfinished sweep can already compare methods on the same seed.
    for seed, base, *values in product(seeds or [None], bases, *vary.values()):
        chosen = {**grid.fields, **dict(zip(vary, values, strict=True)), **({} if seed is None else {"seed": seed})}
        config, applied = ConfigDict(base[chosen.get("scenario.name")].to_dict(), type_safe=False), []
        for name in sorted(chosen, key=lambda name: name != "aggregator.rule"):
            if name in fields_in(config):
                known.add(name)
                if find(config.method.name).trains or not name.startswith(("train.", "aggregator.")):
                    set_field(config, name, chosen[name])
                    applied.append(name)
        made.append((config, [name for name in vary if name in applied]))
    for name in {*grid.fields, *vary} - known:
        fields = {field for config, _ in made for field in fields_in(config)}
        nearest = "".join(f" Did you mean {field}?" for field in get_close_matches(name, fields, n=1, cutoff=0.85))
        raise C2PromptError(f"No method, rule or scenario of this sweep has the field {name!r}.{nearest}")
    return made


def _listed(values: Any, name: str) -> list[Any]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not listed:
        raise C2PromptError(f"The sweep has no values for {name}.")
    return listed


def _base_config(source: Source, method: Any, scenario: str | None) -> ConfigDict:
    if isinstance(source, ConfigDict):
        if method is not None:
            raise C2PromptError(
                "A config is of one method. To sweep methods, give its name or a function of the method."
            )
        return source
    if callable(source):
        return source() if method is None else source(method)
    return get_config(source, method, scenario)


def _callback_by_cell(callback: Callable[..., Any] | None) -> Callable[[Cell], Callable[..., Any] | None]:
    """Checks the user's callback, and returns a function from a cell to the callback for that cell's run."""
    if callback is None:
        return lambda cell: None
    expected = "callback must be a function of (round_number, figures) or (round_number, figures, cell)"
    if not callable(callback):
        raise C2PromptError(f"{expected}, but is {callback!r}.")
    try:
        signature = inspect.signature(callback)
    except ValueError:  # Some built-in functions do not tell.
        return lambda cell: callback
    takes_cell = "cell" in signature.parameters
    try:
        signature.bind(0, {}, **({"cell": None} if takes_cell else {}))
    except TypeError:
        raise C2PromptError(f"{expected}, but takes {signature}.") from None
    return lambda cell: partial(callback, cell=cell) if takes_cell else callback


def _run_cell(cell: Cell, data: Data, callback: Callable[..., Any] | None) -> Cell:
    _write_cell(cell, data)  # Forgets any earlier failure.
    try:
        return replace(cell, result=run(cell.config, cell.workdir, data=data, callback=callback))
    except Exception as error:
        reason = str(error) if isinstance(error, C2PromptError) else f"{type(error).__name__}: {first_line(error)}"
        say(f"Error: {reason}")
        if not isinstance(error, InUseError):
            _write_cell(replace(cell, error=reason), data)
        return replace(cell, error=reason)


def _write_cell(cell: Cell, data: Data) -> None:
    """Writes `cell.json`, from which a report learns of a run that has not started or has failed."""
    with plain_failures():
        write_cell(cell.workdir, settings_for(cell.config, None, data).to_dict(), cell.error)
