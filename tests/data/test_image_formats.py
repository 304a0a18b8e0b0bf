"""Scans, and the formats that are refused or need an extra."""

import numpy as np
import pytest
from PIL import Image

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.data import decoding
from tests.layouts import PIXELS, ROWS, images, read, run_on
from tests.pictures import encoded, prepared, write_files


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_scans_are_read_by_their_range_in_training_and_prediction(tmp_path, dtype, capsys):
    files = {f"{name}/{row}.tif": encoded(300 + 2 * PIXELS[row].astype(dtype), "TIFF") for row, name, _ in ROWS}
    scans, plain = write_files(tmp_path / "scans", files), write_files(tmp_path / "plain", images("{name}/{row}.png"))
    if dtype is np.uint16:
        assert "come out black" in (notes := prepared(scans)[1])
        assert "data.pixel_range" in notes
    else:
        with pytest.raises(c2.C2PromptError, match=r"data\.pixel_range"):
            prepared(scans)
    assert prepared(scans, data__pixel_range="300,810")[0].fingerprint == prepared(plain)[0].fingerprint
    run_on(scans, tmp_path / "of scans", "data.pixel_range=300,810")
    run_on(plain, tmp_path / "of plain")
    printed = []
    for run, file in ("of scans", scans / "bag/0.tif"), ("of plain", plain / "bag/0.png"):
        capsys.readouterr()
        assert cli.main(["predict", str(tmp_path / run), str(file)]) == 0
        printed.append(capsys.readouterr().out.partition(": ")[2])
    assert printed[0] == printed[1]


def test_eps_is_never_opened_under_any_name(tmp_path):
    assert not decoding.is_image("figure.eps")
    with pytest.raises(c2.C2PromptError, match=r"bag/0\.png: it is in no image format that is read"):
        read(tmp_path, images("{name}/{row}.png") | {"bag/0.png": encoded(PIXELS[0], "EPS")})


def test_heic_is_read_with_its_extra_which_is_named_without(tmp_path, monkeypatch):
    pytest.importorskip("pillow_heif").register_heif_opener()
    files = {
        f"{name}/{row}.HEIC": encoded(Image.fromarray(PIXELS[row]).resize((64, 64)), "HEIF") for row, name, _ in ROWS
    }
    assert len(read(tmp_path, files)[0].labels) == 36
    monkeypatch.setattr(decoding, "_formats", lambda: (("PNG",), (".png",)))
    with pytest.raises(c2.C2PromptError, match="pillow-heif"):
        prepared(tmp_path)
