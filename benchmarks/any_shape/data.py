"""The weights and the examples of each task."""

import numpy as np

RATE = 1e-3
WORDS, WIDTH, HEADS, LAYERS, LONGEST = 1000, 128, 4, 2, 128
FEATURES, CUTOFF = 64, 2.0
CENTRES = np.linspace(0, CUTOFF, 16, dtype=np.float32)


def _matrices(rng: np.random.Generator, shapes: dict[str, tuple[int, int]]) -> dict[str, np.ndarray]:
    return {
        name: rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5) for name, shape in shapes.items()
    }


def sentences(rng: np.random.Generator) -> tuple[dict[str, np.ndarray], list[tuple[np.ndarray, ...]]]:
    """A language model, and 200 batches of 8 sentences. A batch has one length."""
    shapes = {"words": (WORDS, WIDTH), "places": (LONGEST, WIDTH), "head": (WIDTH, WORDS)}
    for at in range(LAYERS):
        shapes |= {f"in{at}": (WIDTH, 3 * WIDTH), f"out{at}": (WIDTH, WIDTH)}
        shapes |= {f"up{at}": (WIDTH, 4 * WIDTH), f"down{at}": (4 * WIDTH, WIDTH)}
    lengths = np.clip(rng.lognormal(3.5, 0.6, 200), 4, LONGEST).astype(int)
    return _matrices(rng, shapes), [(rng.integers(WORDS, size=(8, n + 1), dtype=np.int32),) for n in lengths]


def molecules(rng: np.random.Generator) -> tuple[dict[str, np.ndarray], list[tuple[np.ndarray, ...]]]:
    """A force field, and 100 molecules: the positions, both ends of each edge, and the forces."""
    shapes = {f"filter{at}": (len(CENTRES), FEATURES) for at in range(3)}
    shapes |= {f"mix{at}": (FEATURES, FEATURES) for at in range(3)} | {"head": (FEATURES, 1)}
    examples = []
    for atoms in rng.integers(10, 120, 100):
        positions = rng.uniform(0, atoms ** (1 / 3), (atoms, 3)).astype(np.float32)
        distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
        edges = np.array(np.nonzero((distances > 0) & (distances < CUTOFF)), np.int32)
        examples.append((positions, *edges, rng.standard_normal((atoms, 3), np.float32)))
    return _matrices(rng, shapes), examples


TASKS = {"sentences": sentences, "molecules": molecules}
