"""Synthetic handwriting: common variants of each digit, at any size, position and slant."""

import numpy as np
from scipy.interpolate import make_interp_spline

# Each stroke is a spline through its knots "x,y", in a box that is 6 wide and 10 high.
# A semicolon starts a new stroke, which also makes a sharp corner.
DIGIT_VARIANTS = {
    "0": [
        "3,0 .6,2 0,5.5 1,9 3,10 5.2,8.5 6,4.5 5,1 3,0",
        "4,0 1.5,1.5 .3,6 2,10 5,8 5.7,3 3.5,.3",
    ],
    "1": ["3,0 3,10", ".8,3 3.6,0; 3.6,0 3.6,10", "1.3,2 3,0; 3,0 3,10; .8,10 5.2,10"],
    "2": [
        ".4,2.2 1.5,.4 3.4,0 5.2,1.6 4.8,4.4 2.4,7.6 0,10; 0,10 6,10",
        ".8,1.5 3,0 4.8,2 4,6.5 1.8,9.8 .2,8.8 1.6,7.4 4,8.8 6,10",
    ],
    "3": [
        ".5,1.2 2.8,0 5,1.4 4.5,3.6 2.2,4.7; 2.2,4.7 4.8,5.5 5.8,7.6 4.2,9.6 2,10 0,8.8",
        ".5,0 5.4,0; 5.4,0 2.3,4.1; 2.3,4.1 5,5 5.7,7.6 3.4,10 .2,9",
    ],
    "4": ["1.2,0 0,6; 0,6 6,6; 4.6,.5 4.5,10", "4.4,0 0,6.6; 0,6.6 6.2,6.6; 4.4,0 4.4,10"],
    "5": [
        "5.6,0 1,0; 1,0 .6,4.4; .6,4.4 3,3.7 5.3,5 5.7,7.5 3.8,9.8 1.6,9.9 0,8.8",
        "5.8,0 1.4,.4; 1.4,.4 .8,3.8; .8,3.8 3.6,4.4 5.2,7 3.6,9.8 .3,9.2",
    ],
    "6": [
        "4.8,0 2.2,1.4 .4,5 .6,8.4 3,10 5.4,8.6 5.4,6 3,4.9 .5,6.6",
        "3.4,0 1.2,3.5 .6,7.5 2.6,10 5.2,8.6 5.2,6.2 3,6.2 1.6,9",
    ],
    "7": ["0,0 6,0; 6,0 2.2,10", "0,0 5.6,0; 5.6,0 2.2,10; 1.4,5 6.2,5"],
    "8": [
        "5,1.2 3,0 .9,1.4 1.6,3.7 4.4,5.8 5.6,8 3,10 .4,8.2 1.6,5.8 4.4,3.5 5,1.2",
        "3,0 .9,1.2 1.1,3.5 3,4.6 4.9,3.5 5.1,1.2 3,0; 3,4.6 .5,6 .7,8.8 3,10 5.3,8.8 5.5,6 3,4.6",
    ],
    "9": [
        "5.4,1.4 3.2,0 .7,1.3 .6,3.8 2.8,4.8 5.4,2.6; 5.5,1 5.2,5.5 4.6,10",
        "5.4,1.6 3,0 .6,1.5 .9,4.1 3.2,4.8 5.5,2.6; 5.4,1.6 5.7,5.5 4.8,8.8 2.8,10 .7,9.2",
    ],
}


def generate_strokes(
    digit, variant=0, height=1.0, origin=(0, 0), jitter=0.0, seed=0, point_count=24
):
    """Return the strokes of `digit`, each as an array of `point_count` points.

    `jitter` randomizes the slant, width and knots. At 1, points move by about 3% of `height`.
    """
    rng, variants = np.random.default_rng(seed), DIGIT_VARIANTS[digit]
    slant, width_scale = jitter * rng.normal(0, 0.12), np.exp(jitter * rng.normal(0, 0.15))
    strokes = []
    for stroke in variants[variant % len(variants)].split(";"):
        knots = np.array([point.split(",") for point in stroke.split()], float)
        knots += rng.normal(0, 0.25 * jitter, knots.shape)
        spline = make_interp_spline(np.linspace(0, 1, len(knots)), knots, min(3, len(knots) - 1))
        noise = rng.normal(0, 0.08 * jitter, (point_count, 2))
        x, y = (spline(np.linspace(0, 1, point_count)) + noise).T
        strokes.append(np.stack([x * width_scale + slant * (5 - y), y], 1) * height / 10 + origin)
    return strokes
