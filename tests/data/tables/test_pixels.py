import numpy as np
import pandas as pd
import pytest

from orchestrator.data.tables.encoding import encode_table, fit_encoding, infer_pixel_encoding
from orchestrator.data.tables.labels import find_target, read_labels
from orchestrator.data.tables.readers import convert_to_table
from orchestrator.errors import DataError

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 1, 8, 8), dtype=np.uint8)
IMAGES[:, :, [0, -1], [0, -1]] = 0
LABELS = np.arange(1, 13) % 3
PIXELS = pd.DataFrame(IMAGES.reshape(12, 64)).add_prefix("pixel")
LABEL_FIRST = pd.concat([pd.Series(LABELS, name="label"), PIXELS], axis=1)
LABEL_LAST = PIXELS.assign(label=LABELS)
GRID_NAMES = ["label", *(f"{row}x{column}" for row in range(1, 9) for column in range(1, 9))]


def format_csv(frame, header=False):
    return frame.to_csv(index=False, header=header)


def fit_table(table):
    return fit_encoding(table, np.arange(8), find_target(table, None), None)


CSV_VARIANTS = {
    "label first": format_csv(LABEL_FIRST),
    "label last": format_csv(LABEL_LAST),
    "header": format_csv(LABEL_FIRST, True),
    "grid header": format_csv(LABEL_FIRST, GRID_NAMES),
    "numbered header": format_csv(LABEL_LAST, [*map(str, range(64)), "label"]),
    "shuffled, with an id": format_csv(LABEL_FIRST.iloc[:, ::-1].assign(id=range(12)), True),
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_pixel_table_encodes_to_raw_images(parse_table, name):
    table = parse_table(CSV_VARIANTS[name])
    encoding = fit_table(table)
    assert (encoding.image_shape, encoding.width) == ((1, 8, 8), 64)
    assert [summary for _, summary in encoding.describe_columns()] == ["pixels, 8x8"]
    assert read_labels(table, encoding.target).astype(int).tolist() == LABELS.tolist()
    for other in (table, parse_table(format_csv(PIXELS)), parse_table(format_csv(PIXELS, True))):
        np.testing.assert_array_equal(encode_table(other, encoding), IMAGES, strict=True)


@pytest.mark.parametrize("frame", [LABEL_FIRST, LABEL_LAST, PIXELS])
def test_single_headerless_row_encodes_to_image(parse_table, frame):
    training_encoding = fit_table(
        parse_table(format_csv(LABEL_LAST if frame is LABEL_LAST else LABEL_FIRST, True))
    )
    row = parse_table(format_csv(frame[:1]))
    for encoding in (training_encoding, infer_pixel_encoding(row)):
        np.testing.assert_array_equal(encode_table(row, encoding), IMAGES[:1])


def test_fractional_pixels_are_not_scaled():
    table = convert_to_table((PIXELS / 255).assign(label=LABELS))
    expected = (IMAGES / 255).astype(np.float32)
    np.testing.assert_array_equal(encode_table(table, fit_table(table)), expected, strict=True)


@pytest.mark.parametrize("frame", [LABEL_LAST.assign(pixel5=-1), LABEL_LAST.assign(age=LABELS)])
def test_non_pixel_values_disable_pixel_encoding(frame):
    assert fit_table(convert_to_table(frame)).image_shape is None


def test_infer_pixel_encoding_returns_none_for_other_tables():
    assert infer_pixel_encoding(convert_to_table({"a": 1})) is None


@pytest.mark.parametrize("value", [300, None, "x"])
def test_invalid_pixel_error_names_cell(value):
    with pytest.raises(DataError, match="row 1, column pixel5"):
        encode_table(
            convert_to_table(PIXELS.assign(pixel5=value)), fit_table(convert_to_table(LABEL_LAST))
        )
