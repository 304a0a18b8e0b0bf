"""Executes each notebook at a small size, by adding a cell after the one tagged `parameters`."""

import sys

import pytest

from tests.toys import ROOT

pytestmark = pytest.mark.slow

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

TINY = {
    "backbone.name": "random:tiny",
    "backbone.image_size": 12,
    "method.blocks": (7,),
    "train.epochs": 1,
    "scenario.phases": 2,
}
CHANGES = {
    "quickstart": TINY,
    "aggregator": TINY,
    "imagenet_r": TINY
    | {"data.name": "fashion_mnist_small", "scenario.classes_per_task": 4, "scenario.draw": "random"},
}


def test_all_notebooks_have_the_install_cell_that_ci_runs():
    notebooks = [nbformat.read(file, 4) for file in (ROOT / "notebooks").glob("*.ipynb")]
    cells = [cell.source for each in notebooks for cell in each.cells if "install" in cell.metadata.get("tags", ())]
    assert cells == [cells[0]] * len(notebooks)


@pytest.mark.parametrize("name", sorted(file.stem for file in (ROOT / "notebooks").glob("*.ipynb")))
def test_a_notebook_runs(name, tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    (position,) = (index for index, cell in enumerate(notebook.cells) if "parameters" in cell.metadata.get("tags", ()))
    notebook.cells.insert(position + 1, nbformat.v4.new_code_cell(f"CHANGES = {CHANGES[name]!r}\nQUICK_CHECK = True"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin", prepend=":")
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert printed.index("This machine passed the check") < printed.index("Plan:")
    assert "█" in printed
    assert "\x1b" not in printed
    assert [output.text for output in outputs if output.get("name") == "stderr" and "Warning" in output.text] == []
