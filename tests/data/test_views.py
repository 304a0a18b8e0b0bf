"""Crops, resizing and flips, against PyTorch's and Pillow's own."""

import numpy as np
import pytest
from PIL import Image

from c2prompt_jax.data.decoding import Centre, CropSource
from c2prompt_jax.data.views import draw_boxes, view


def scene(height, width):
    """Smooth colour with fine noise on top, so that both a shift and a lack of filtering show."""
    random = np.random.default_rng(0)
    smooth = Image.fromarray(random.integers(20, 220, (7, 9, 3), np.uint8)).resize(
        (width, height), Image.Resampling.BILINEAR
    )
    return np.asarray(smooth) + random.integers(0, 30, (height, width, 3), np.uint8)


def torch_resize(image, size, mode="bilinear"):
    torch = pytest.importorskip("torch")
    planes = torch.tensor(np.array(image)).permute(2, 0, 1)[None].float()
    return torch.nn.functional.interpolate(planes, size, mode=mode, antialias=True)[0].permute(1, 2, 0).numpy()


@pytest.mark.parametrize("shape", [(32, 32), (375, 500), (901, 187), (3000, 4500)])
def test_the_test_view_is_a_resize_then_a_centre_crop(shape):
    image = scene(*shape)
    height, width = (256 * side // min(shape) for side in shape)
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    expected = torch_resize(image, (height, width))[top : top + 224, left : left + 224]
    assert np.abs(Centre(224, 256, False, "bilinear")(Image.fromarray(image)) - expected).max() <= 1.1
    stretched = torch_resize(image, (256, 256), "bicubic")[16:240, 16:240]
    assert np.abs(Centre(224, 256, True, "bicubic")(Image.fromarray(image)) - stretched).max() <= 1.2


@pytest.mark.parametrize(
    ("shape", "mean_error"), [((32, 32), 0.4), ((300, 440), 0.4), ((900, 300), 3), ((3000, 4500), 1)]
)
def test_a_crop_on_the_device_is_pillows(shape, mean_error):
    """An image above the stored size is resampled twice, so there the match is near, in grey levels, and not exact."""
    image = Image.fromarray(scene(*shape))
    boxes = draw_boxes(np.random.RandomState(0), np.tile(shape, (5, 1)), (0.08, 1), (3 / 4, 4 / 3))
    stored, canvas = CropSource(448)(image), np.full((5, 448, 448, 3), 255, np.uint8)
    canvas[:, : stored.shape[0], : stored.shape[1]] = stored
    flips = np.arange(5) % 2 == 1
    found = 255 * np.asarray(view(canvas, boxes * np.tile(np.divide(stored.shape[:2], shape), 2), flips, 224))
    for (top, left, height, width), flip, pixels in zip(boxes, flips, found, strict=True):
        expected = np.asarray(
            image.crop((left, top, left + width, top + height)).resize((224, 224), Image.Resampling.BILINEAR)
        )
        assert np.abs(pixels - (expected[:, ::-1] if flip else expected)).mean() < mean_error


def test_boxes_follow_the_published_distribution():
    shapes = np.tile([300, 400], (20_000, 1))
    boxes = draw_boxes(np.random.RandomState(0), shapes, (0.08, 1), (3 / 4, 4 / 3))
    assert ((boxes[:, :2] >= 0) & (boxes[:, :2] + boxes[:, 2:] <= shapes)).all()

    random = np.random.default_rng(1)
    areas, ratios = random.uniform(0.08, 1, 60_000) * 120_000, np.exp(random.uniform(-1, 1, 60_000) * np.log(4 / 3))
    sides = np.stack([np.sqrt(areas / ratios), np.sqrt(areas * ratios)], axis=1)
    sides = sides[(sides <= [300, 400]).all(1)]
    assert np.quantile(boxes[:, 2:], [0.1, 0.5, 0.9], axis=0) == pytest.approx(
        np.quantile(sides, [0.1, 0.5, 0.9], axis=0), abs=3
    )
    assert (boxes[:, :2] + boxes[:, 2:] / 2).mean(0) == pytest.approx([150, 200], abs=1.5)


def test_a_thin_image_gets_its_centre():
    assert draw_boxes(np.random.RandomState(0), np.array([[9, 900]]), (0.08, 1), (3 / 4, 4 / 3)).tolist() == [
        [0, 444, 9, 12]
    ]
