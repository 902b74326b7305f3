"""Noisy pictures of digits, drawn from a small bitmap font."""

import numpy as np

SIDE = 12
_FONT = """
.###. ..#.. .###. ####. ...#. ##### ..##. ##### .###. .###.
#...# .##.. #...# ....# ..##. #.... .#... ....# #...# #...#
#...# ..#.. ....# ....# .#.#. ####. #.... ...#. #...# #...#
#...# ..#.. ...#. .###. #..#. ....# ####. ..#.. .###. .####
#...# ..#.. ..#.. ....# ##### ....# #...# .#... #...# ....#
#...# ..#.. .#... ....# ...#. #...# #...# .#... #...# ...#.
.###. .###. ##### ####. ...#. .###. .###. .#... .###. .##..
"""
_GLYPHS = np.array([[list(cell) for cell in row.split()] for row in _FONT.strip().splitlines()]).swapaxes(0, 1) == "#"


def draw(digits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One image of shape [1, SIDE, SIDE] for each digit, at a random place and with noise."""
    images = rng.normal(0, 0.2, (len(digits), 1, SIDE, SIDE)).astype(np.float32)
    for image, digit in zip(images, digits, strict=True):
        top, left = rng.integers(SIDE - 6), rng.integers(SIDE - 4)
        image[0, top : top + 7, left : left + 5] += _GLYPHS[digit] * rng.uniform(0.8, 1.1)
    return images


def as_text(pictures: np.ndarray) -> str:
    """Pictures with values from 0 to 1, side by side."""
    shades = np.array(list("  .:#@"))[np.clip(pictures * 6, 0, 5).astype(int)]
    return "\n".join(" ".join("".join(row) for row in rows) for rows in shades.swapaxes(0, 1))
