"""Normalization of drawn and photographed digits to the style of the training data."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage
from serving.strokes import DIGIT_VARIANTS, generate_strokes
from sklearn.datasets import load_digits

from orchestrator.data.manifest import Preprocessing
from orchestrator.serving.digits import DigitNormalizer

DIGITS = tuple(DIGIT_VARIANTS)


def create_normalizer(shape=(1, 28, 28), mean=(33.0,), classes=DIGITS):
    preprocessing = Preprocessing(
        shape=shape, mean=mean, std=(1.0,), pixel_max=255, resize="stretch", table=None
    )
    return DigitNormalizer.create_for_model(preprocessing, classes)


def render_png(strokes, stroke_width, foreground=30, background=230, shadow=0, border_width=0):
    image = Image.new("L", (320, 240), background)
    draw = ImageDraw.Draw(image)
    for stroke in strokes:
        draw.line(stroke.ravel().tolist(), foreground, stroke_width, "curve")
    draw.rectangle((0, 0, *image.size), outline=60, width=border_width)
    draw.point((3, 230), foreground)  # noise
    shaded = np.asarray(image) * np.linspace(1 - shadow, 1, image.width)
    Image.fromarray(shaded.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("digit", DIGITS)
def test_strokes_get_mnist_geometry_at_any_size_and_position(digit):
    (image,) = create_normalizer().normalize_strokes(generate_strokes(digit, height=300))
    rows = np.flatnonzero(image.max(1) > 100)
    assert rows[-1] - rows[0] + 1 in (19, 20, 21)
    assert ndimage.center_of_mass(image) == pytest.approx((14, 14), abs=0.3)
    assert 40 < image.sum() / 255 < 160  # MNIST's mean is 59 for class 1 and 136 for class 0.

    small_strokes, dot = generate_strokes(digit, height=0.01, origin=(900, -40)), np.zeros((1, 2))
    (small_image,) = create_normalizer().normalize_strokes([*small_strokes, dot])
    assert np.abs(small_image.astype(int) - image).mean() < 1


def test_horizontal_line_is_centered():
    for shape in ((1, 28, 28), (1, 8, 8)):
        (image,) = create_normalizer(shape).normalize_strokes([np.array([[0.0, 5], [9, 5]])])
        assert image[shape[1] // 2].max() > 200
        assert not image[0].any()


def test_normalizer_requires_gray_digit_model_and_follows_its_polarity():
    strokes = generate_strokes("7")
    assert not create_normalizer(classes=("0", "1"))
    assert not create_normalizer((3, 32, 32), (120.0, 110.0, 100.0))
    gray_rgb = create_normalizer((3, 28, 28), (33.0,) * 3).normalize_strokes(strokes)
    assert gray_rgb.shape == (3, 28, 28)
    dark_on_light = create_normalizer(mean=(222.0,)).normalize_strokes(strokes)
    assert np.array_equal(dark_on_light, 255 - create_normalizer().normalize_strokes(strokes))


def test_digits_model_classifies_jittered_strokes(digit_server):
    model, seeds = digit_server.model, range(10_000, 10_200)
    drawings = [generate_strokes(str(seed % 10), seed // 10, jitter=1, seed=seed) for seed in seeds]
    normalizer = DigitNormalizer.create_for_model(model.preprocessing, model.classes)
    images = np.stack([normalizer.normalize_strokes(strokes) for strokes in drawings]) * (16 / 255)
    assert images.mean() == pytest.approx(load_digits().data.mean(), rel=0.1)
    labels = [int(prediction.label) for prediction in model.predict(images)]
    assert np.mean(np.equal(labels, np.array(seeds) % 10)) > 0.85


@pytest.mark.parametrize(
    ("height", "origin", "options"),
    [
        (200, (90, 20), {"stroke_width": 1}),
        (40, (270, 10), {"stroke_width": 4, "shadow": 0.4}),
        (160, (20, 50), {"stroke_width": 18, "foreground": 255, "background": 0}),
        (120, (100, 60), {"stroke_width": 3, "border_width": 25}),
        (80, (130, 80), {"stroke_width": 3, "border_width": 70, "foreground": 160}),
    ],
    ids=["thin", "small with shadow", "thick light on dark", "dark border", "low contrast"],
)
def test_digit_route_classifies_images(digit_server, height, origin, options):
    files = {
        digit: render_png(generate_strokes(digit, 0, height, origin), **options) for digit in DIGITS
    }
    predictions = digit_server.upload(files, "/digit").json()
    assert sum(prediction["label"] == prediction["input"] for prediction in predictions) >= 9
    expected = digit_server.model.predict([prediction["pixels"] for prediction in predictions])
    assert predictions[7]["probabilities"] == pytest.approx(expected[7].probabilities, abs=1e-6)


def test_digit_route_returns_csv_without_pixels(digit_server):
    strokes = [stroke.tolist() for stroke in generate_strokes("0")]
    header, row = digit_server.post("/digit?format=csv", json={"strokes": strokes}).text.split()
    assert header.split(",") == ["input", "label", *(f"probability_{digit}" for digit in DIGITS)]
    assert row.startswith("0,0,")


def test_digit_route_rejects_blank_image(digit_server):
    response = digit_server.upload({"blank.png": render_png([], 1, foreground=230)}, "/digit")
    assert response.status_code == 422
    assert "blank.png contains no handwriting" in response.text


def test_white_on_transparent_matches_white_on_black(tmp_path):
    content = render_png(generate_strokes("3", 0, 160, (90, 40)), 8, foreground=255, background=0)
    opaque = Image.open(io.BytesIO(content))
    opaque.save(tmp_path / "opaque.png")
    Image.merge("LA", [Image.new("L", opaque.size, 255), opaque]).save(tmp_path / "alpha.png")
    normalize_image = create_normalizer().normalize_image
    expected = normalize_image(tmp_path / "opaque.png")
    assert np.array_equal(normalize_image(tmp_path / "alpha.png"), expected)


def test_image_with_one_row_is_normalized(tmp_path):
    Image.fromarray(np.uint8([[0] * 20 + [255] * 470 + [0] * 20])).save(tmp_path / "row.png")
    assert create_normalizer().normalize_image(tmp_path / "row.png").any()
