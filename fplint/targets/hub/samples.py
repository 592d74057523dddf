"""Provide built-in inputs: texts written for this purpose, and pictures and speech-like sounds made by formula."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# A story, a report and code, since a model's largest activations differ a great deal from one kind of text to another.
TEXTS = (
    "The ferry left the harbour at six, an hour before the fog lifted. Marta had crossed to the island every autumn "
    "since her grandfather died, to close up the house and bring back the apples. This year the orchard wall had "
    "fallen, and a neighbour's sheep stood among the trees as though they had always lived there. She counted them "
    "twice, laughed, and went inside to light the stove. By evening it was raining hard, and she had decided, without "
    "quite noticing the moment, that she would stay until spring.",
    "Summarize the following report. On 14 March 2021 the council approved a budget of $48.7 million, up 3.2% on the "
    "year before. Roads and bridges receive $12.5 million, schools $19.1 million and the water system $6.4 million; "
    'the remainder covers pensions and debt. "We cannot keep postponing repairs," the treasurer told reporters. '
    "Opponents warned that property taxes would rise by about $85 per household, and asked for a public vote.",
    "Question: why does my function return None for some lists?\n\ndef find(items, target):\n"
    "    for i, item in enumerate(items):\n        if item == target:\n            return i\n\n"
    "Answer: when nothing matches, the loop ends and Python falls off the end of the function. Raise a ValueError or "
    "return -1 there. If the list is sorted, a binary search takes O(log n) steps instead of O(n).",
)
TRANSCRIPT = "The ferry left the harbour at six, an hour before the fog lifted, and by evening it was raining hard."

_SIDE = 384
_SECONDS = 6
_VOWELS = ((730, 1090, 2440), (270, 2290, 3010), (530, 1840, 2480), (570, 840, 2410), (300, 870, 2240))  # formants, Hz


def picture(seed: int) -> NDArray[np.uint8]:
    """Draw overlapping shaded discs of all sizes. This "dead leaves" model has a photograph's edges and spectrum."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:_SIDE, :_SIDE] / _SIDE
    palette = rng.uniform(0.15, 0.85, (6, 1)) + rng.normal(0, 0.12, (6, 3))
    pixels = np.tile(palette[0], (_SIDE, _SIDE, 1))
    for radius in np.sort(0.012 / np.sqrt(rng.uniform(0.001, 1, 300)))[::-1]:
        row, column = rng.random(2)
        inside = (rows - row) ** 2 + (columns - column) ** 2 < radius**2
        shade = (rows[inside] - row) / radius * rng.normal(0, 0.08) + rng.normal(0, 0.06)
        pixels[inside] = rng.choice(palette) + shade[:, None]
    return np.asarray((pixels + rng.normal(0, 0.015, pixels.shape)).clip(0, 1) * 255, np.uint8)


def speech(seed: int, rate: int) -> NDArray[np.float32]:
    """Synthesise syllables of a hiss and a vowel, at a wandering pitch and with pauses."""
    rng = np.random.default_rng(seed)
    voice = rng.uniform(100, 220)
    pieces: list[Any] = []
    while sum(map(len, pieces)) < _SECONDS * rate:
        length = int(rate * rng.uniform(0.12, 0.28))
        pitch = voice * np.linspace(rng.uniform(0.85, 1.15), rng.uniform(0.85, 1.15), length)
        harmonics = np.arange(1, int(rate / 4 / voice))[:, None]
        gains = sum(1 / (1 + ((harmonics * pitch - formant) / 80) ** 2) for formant in rng.choice(_VOWELS)) / harmonics
        vowel = (gains * np.sin(2 * np.pi * harmonics * np.cumsum(pitch) / rate)).sum(0)
        hiss = np.diff(rng.normal(0, 0.015, rate // 16))
        pause = np.zeros(int(rate * rng.choice([0, 0, 0.03, 0.2])))
        pieces += [hiss, 0.3 * vowel / abs(vowel).max() * np.hanning(length) ** 0.5, pause]
    sound = np.concatenate(pieces)[: _SECONDS * rate]
    return np.asarray(sound + rng.normal(0, 0.002, len(sound)), np.float32)
