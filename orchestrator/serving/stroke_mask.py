"""Binary masks of handwriting, from strokes or an image. A digit's longer side is MASK_SIZE."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from orchestrator.data.images import ImageDecoder, open_image
from orchestrator.errors import DataError

MASK_SIZE = 224  # Half of this is a multiple of 8 and of 28.
_MIN_WORKING_SIZE, _MAX_WORKING_SIZE = 112, 512  # in pixels, on an image's longer side
_GRAYSCALE_DECODER = ImageDecoder(1, MASK_SIZE, MASK_SIZE, "stretch")
_MIN_CONTRAST = 20  # out of 255
_FOREGROUND_THRESHOLD = 0.45  # relative to the maximum contrast
_MIN_COMPONENT_AREA = 0.05  # relative to the largest connected component

_MIN_PAPER_WIDTH = 0.25  # relative to the image; no stroke is this wide
_MIN_PAPER_RECTANGULARITY = 0.88  # area over bounding rectangle area; an ellipse has 0.79
_MIN_PAPER_EDGE_CONTRAST = 40  # out of 255; a shadow has a softer edge
_PAPER_EDGE_PIXELS = 4
_PAPER_ANGLES = np.radians(np.arange(0, 90, 3))


def rasterize_strokes(strokes: Sequence[np.ndarray]) -> np.ndarray:
    """Draw `strokes` of points (x, y), in any unit with y downward. Ignore single-point strokes."""
    lines = [stroke for stroke in strokes if (stroke != stroke[0]).any()]
    if not lines:
        raise DataError("The drawing has no line. Draw a digit.")
    points = np.concatenate(lines)
    origin, scale = points.min(0), (MASK_SIZE - 1) / np.ptp(points, axis=0).max()
    image = Image.new("1", (MASK_SIZE, MASK_SIZE))
    draw = ImageDraw.Draw(image)
    for line in lines:
        draw.line(((line - origin) * scale).round().ravel().tolist(), fill=1)
    return np.asarray(image)


def extract_stroke_mask(path: Path) -> np.ndarray:
    """Segment the handwriting in the image at `path`, either dark on light or light on dark."""
    with open_image(path) as image:
        image.draft(None, (_MAX_WORKING_SIZE, _MAX_WORKING_SIZE))
        size = min(max(*image.size, _MIN_WORKING_SIZE), _MAX_WORKING_SIZE)
        pixels = _resize_image(_GRAYSCALE_DECODER.convert_image(image), size)
        # White strokes on a transparent background are visible only in the alpha channel.
        if image.has_transparency_data and np.ptp(pixels) < _MIN_CONTRAST:
            pixels = _resize_image(image.convert("RGBA").getchannel("A"), size)
    pixels = _crop_to_paper(pixels)
    if margin := min(pixels.shape) // 120:  # A screenshot may include a window border.
        pixels = pixels[margin:-margin, margin:-margin]
    # Top-hat filters measure contrast against the local background, which removes shadows.
    light_contrast = ndimage.white_tophat(pixels, size // 2)
    dark_contrast = ndimage.black_tophat(pixels, size // 2)
    contrast = max(light_contrast, dark_contrast, key=partial(_score_polarity, pixels))
    if contrast.max() < _MIN_CONTRAST:
        raise DataError(
            f"{path} contains no handwriting. Upload an image of one digit on a plain background."
        )
    mask = Image.fromarray(_select_stroke_components(contrast)).convert("L")
    coverage = _resize_image(mask.crop(mask.getbbox()), MASK_SIZE)
    return np.asarray(coverage > coverage.max() // 4)  # Resizing makes thin strokes faint.


def estimate_stroke_width(mask: np.ndarray) -> float:
    """Estimate the stroke width in `mask`, whose mean distance to the edge is a quarter of it."""
    distances = ndimage.distance_transform_edt(np.pad(mask, 1))
    return max(1.0, 4 * float(distances[distances > 0].mean()) - 2)


def _resize_image(image: Image.Image, longer_side: int) -> np.ndarray:
    size = [max(1, round(side * longer_side / max(image.size))) for side in image.size]
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))


def _score_polarity(pixels: np.ndarray, contrast: np.ndarray) -> float:
    """Return how much the pixels that `contrast` selects differ from the background.

    With the wrong polarity, `contrast` selects only the background between the strokes.
    """
    foreground = pixels[contrast >= _FOREGROUND_THRESHOLD * contrast.max()]
    return float(abs(foreground.mean() - np.median(pixels))) if contrast.any() else -1


def _select_stroke_components(contrast: np.ndarray) -> np.ndarray:
    """Threshold `contrast`, and remove small connected components.

    Also remove components along the border, such as a frame or a desk, if enough else remains.
    """
    is_foreground = contrast > _FOREGROUND_THRESHOLD * contrast.max()
    components, component_count = ndimage.label(is_foreground, np.ones((3, 3)))
    areas = np.bincount(components.ravel())
    areas[0] = 0  # the background
    border = np.concatenate([components[0], components[-1], components[:, 0], components[:, -1]])
    border_lengths = np.bincount(border, minlength=component_count + 1)
    interior_areas = np.where(border_lengths < min(components.shape) / 2, areas, 0)
    if interior_areas.max() >= max(components.shape) / 10:
        areas = interior_areas
    return np.asarray((areas > _MIN_COMPONENT_AREA * areas.max())[components])


def _crop_to_paper(pixels: np.ndarray) -> np.ndarray:
    """Crop `pixels` to a sheet of paper on a darker surface, or return them unchanged.

    The corners outside a rotated sheet are filled with the nearest paper pixel.
    """
    regions, region_count = ndimage.label(pixels > np.percentile(pixels, [1, 99]).mean())
    if not region_count:
        return pixels
    paper = ndimage.binary_fill_holes(regions == np.bincount(regions.ravel())[1:].argmax() + 1)
    interior = ndimage.minimum_filter(paper, 2 * _PAPER_EDGE_PIXELS + 1)
    outer_edge = ndimage.maximum_filter(paper, 2 * _PAPER_EDGE_PIXELS + 1) & ~paper
    if not (interior.any() and outer_edge.any()):
        return pixels
    inner_edge = paper & ~interior
    edge_contrast = np.median(pixels[inner_edge]) - np.median(pixels[outer_edge])
    if edge_contrast < _MIN_PAPER_EDGE_CONTRAST or not _is_wide_rectangle(paper, inner_edge):
        return pixels
    nearest = ndimage.distance_transform_edt(~interior, return_distances=False, return_indices=True)
    return np.asarray(pixels[tuple(nearest)][ndimage.find_objects(paper.astype(int))[0]])


def _is_wide_rectangle(region: np.ndarray, edge: np.ndarray) -> bool:
    """Return whether the mask `region`, with the mask `edge`, is a wide rectangle at any angle."""
    # The region has no edge where it extends beyond the image, so add the corners that it covers.
    corners = np.argwhere(region[np.ix_([0, -1], [0, -1])])
    outline = np.vstack([np.argwhere(edge), corners * (np.array(region.shape) - 1)])
    cosines, sines = np.cos(_PAPER_ANGLES), np.sin(_PAPER_ANGLES)
    axes = np.array([cosines, sines]), np.array([-sines, cosines])
    sides_by_angle = np.array([np.ptp(outline @ axis, axis=0) for axis in axes]) + 1
    sides = sides_by_angle[:, sides_by_angle.prod(0).argmin()]
    is_wide = sides.min() > _MIN_PAPER_WIDTH * max(region.shape)
    return bool(is_wide and region.sum() > _MIN_PAPER_RECTANGULARITY * sides.prod())
