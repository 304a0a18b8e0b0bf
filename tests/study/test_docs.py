"""The guides' code and the examples run, on a tiny backbone."""

import functools
import inspect
import re
import runpy

import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.config import fields_in, set_field
from tests.toys import ROOT

TINY = {"backbone.name": "random:tiny", "backbone.image_size": 12, "method.blocks": (7,), "train.epochs": 1}


@pytest.fixture(autouse=True)
def tiny(monkeypatch, tmp_path):
    @functools.wraps(c2.get_config)
    def get_config(name, method=None, real=c2.get_config):
        config = real(name, method)
        for field in TINY.keys() & fields_in(config).keys():
            set_field(config, field, TINY[field])
        return config

    monkeypatch.setattr(c2, "get_config", get_config, raising=False)
    monkeypatch.setattr("c2prompt_jax.methods.registry._USERS", {})
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/aggregators.md", "docs/api.md", "docs/new-method.md"])
@pytest.mark.slow
def test_a_pages_code_runs(page, tmp_path, capsys):
    (tmp_path / "page.py").write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    )
    runpy.run_path(str(tmp_path / "page.py"))
    assert "Test accuracy is" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("confidence_rule", "aggregator.own=0.9"),
        ("adapter_method", "method.rank=8"),
        ("lora_method", "method.rank=8"),
        ("replay_method", "method.exemplars=40"),
    ],
)
@pytest.mark.slow
def test_an_example_runs_from_the_command_line(name, flag):
    assert cli.main([f"--config={ROOT}/examples/{name}.py", f"--config.{flag}"]) == 0


@pytest.mark.slow
def test_the_comparison_of_rules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    script = runpy.run_path(str(ROOT / "examples/compare_rules.py"))
    c2.testing.check_aggregator(script["confidence"], equivariant=True)
    rows = script["compare"](c2.get_config("quickstart"), tmp_path, 5, fork=True)
    assert list(rows) == list(script["RULES"])
    assert all(replayed == pytest.approx(forked) for replayed, forked in rows.values())


def test_the_examples_use_public_names_only():
    for file in (ROOT / "examples").glob("*.py"):
        source = file.read_text()
        assert not re.search(r"(from|import) c2prompt_jax\.", source)
        for module, names in {
            "c2": c2.__all__,
            "methods": c2.methods.__all__,
            "aggregation": c2.aggregation.__all__,
        }.items():
            assert set(re.findall(rf"\b{module}\.(\w+)", source)) <= set(names)


def test_the_reference_has_every_public_name():
    page, modules = (ROOT / "docs/api.md").read_text(), [getattr(c2, name) for name in c2.__all__]
    names = [*c2.__all__, *(name for module in modules for name in getattr(module, "__all__", ()))]
    assert [name for name in names if not re.search(rf"[`.]{name}[`.(]", page)] == []


def test_every_public_function_and_class_has_a_docstring():
    modules = [c2, *filter(inspect.ismodule, (getattr(c2, name) for name in c2.__all__))]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    # A dataclass or NamedTuple without a docstring is given its signature as one.
    bare = [
        each.__name__
        for each in filter(callable, public)
        if not each.__doc__ or each.__doc__.startswith(f"{each.__name__}(")
    ]
    assert bare == []


def test_the_page_of_docstrings_has_every_public_name():
    assert set(re.findall(r"::: c2prompt_jax\.(\w+)", (ROOT / "docs/reference.md").read_text())) == set(c2.__all__)


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]+))?\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
                    page.name,
                    anchor,
                )
