"""A small perceptron that corrects the ridge, and guesses its own error.

It is written on NumPy: at this size that trains faster than torch starts.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from msi_fill.errors import FitError
from msi_fill.methods.regression.examples import Examples
from msi_fill.methods.regression.features import Features

SQUARES = 32  # in a batch
HUBER = 0.7
DECAY = 0.4
WARM_UP = 15
TYPICAL_PIXELS = 30_000  # `steps` is for this many; it grows with the square root


@dataclass(frozen=True)
class Network:
    layers: tuple[tuple[np.ndarray, np.ndarray], ...]

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """(pixel, band + 1): the last column is the logarithm of the expected error."""
        return self.activations(inputs)[-1]

    def activations(self, inputs: np.ndarray) -> list[np.ndarray]:
        found = [inputs]
        for weights, bias in self.layers:
            if len(found) > 1:
                np.maximum(found[-1], 0, out=found[-1])
            found.append(found[-1] @ weights)
            found[-1] += bias
        return found


def emphasis(features: Features) -> np.ndarray:
    """How loudly each standardised feature enters a network: minor components, being mostly noise, more softly."""
    loudness = np.zeros(len(features.scale), np.float32)
    for kind, part in features.kinds.items():
        spread = 1 / features.scale[part]
        loudness[part] = {"tone": 1.0, "value": 0.3, "neighbour": 0.4}.get(kind, 0.5) * (spread / spread.max()) ** 0.3
    return loudness


def squashed(rows: np.ndarray, loudness: np.ndarray) -> np.ndarray:
    inputs = rows * loudness
    return np.clip(inputs, -4, 4, out=inputs)


def train(
    examples: Examples,
    usable: np.ndarray,
    features: Features,
    targets: np.ndarray,
    rng: np.random.Generator,
    widths: tuple[int, ...],
    steps: int,
    rate: float,
) -> Network:
    """AdamW on a Huber loss, in which a square's shared error counts little."""
    loudness, tuning = emphasis(features), features.tuning
    steps = max(round(steps * min(np.sqrt(np.count_nonzero(usable) / TYPICAL_PIXELS), 3)), 1)
    unit = np.float32(max(targets[usable][::7].std(), 1e-6))
    sizes = [len(loudness), *widths, targets.shape[1] + 1]
    shapes = [shape for pair in pairwise(sizes) for shape in (pair, pair[1:])]
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    parameters, gradient, momentum, variance, decaying = np.zeros((5, ends[-1]), np.float32)

    def as_layers(flat: np.ndarray) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        parts = [part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)]
        return tuple(zip(parts[::2], parts[1::2], strict=True))

    network, gradients = Network(as_layers(parameters)), as_layers(gradient)
    for weights, _ in network.layers[:-1]:
        weights[:] = rng.standard_normal(weights.shape) / np.sqrt(len(weights))
    for weights, _ in as_layers(decaying):
        weights[:] = DECAY
    squares = examples.squares(usable, 2 if len(usable) > 200_000 else 1)
    batch = SQUARES * squares.shape[1]
    noise = tuning.noise * rng.standard_normal((2 * batch, len(loudness)), np.float32)
    ones = np.ones(batch, np.float32)

    for step in range(1, steps + 1):
        rows = squares[rng.integers(len(squares), size=SQUARES)]
        inputs = squashed(examples.inputs.take(rows.ravel(), axis=0), loudness)
        inputs += noise[(start := rng.integers(batch)) : start + batch]
        activations = network.activations(inputs)
        outputs = activations[-1].reshape(*rows.shape, -1)
        wanted = targets.take(rows, axis=0) / unit
        signal = _loss_gradient(outputs, wanted, usable[rows], tuning.discount).reshape(batch, -1)
        for layer in reversed(range(len(gradients))):
            np.matmul(activations[layer].T, signal, out=gradients[layer][0])
            np.matmul(ones, signal, out=gradients[layer][1])
            if layer:
                signal = signal @ network.layers[layer][0].T
                signal *= activations[layer] > 0
        pace = rate * min(step / WARM_UP, 1, 2 * (1 - (step - 1) / steps))
        momentum += 0.1 * (gradient - momentum)
        variance += 0.01 * (gradient * gradient - variance)
        unbiased = (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        parameters -= pace * (unbiased * momentum / (np.sqrt(variance) + 1e-6) + decaying * parameters)

    if not np.isfinite(parameters).all():
        raise FitError("the fit diverged; lower internal.rate")
    weights, bias = network.layers[-1]
    weights[:, :-1] *= unit
    bias[:-1] *= unit
    return network


def _loss_gradient(outputs: np.ndarray, targets: np.ndarray, usable: np.ndarray, discount: float) -> np.ndarray:
    weight = usable[..., None].astype(np.float32)
    share = (discount * weight / weight.sum(axis=1, keepdims=True)).transpose(0, 2, 1)
    mean_of_bands = np.full((targets.shape[2], 1), 1 / targets.shape[2], np.float32)
    error = outputs[..., :-1] - targets
    size = 0.5 * np.log(np.square(error) @ mean_of_bands + 1e-3)
    error -= share @ error
    error *= weight / np.sqrt(1 + np.square(error) @ mean_of_bands / HUBER**2)
    error -= share.transpose(0, 2, 1) * error.sum(axis=1, keepdims=True)
    return np.concatenate([error, 0.5 * weight * (outputs[..., -1:] - size)], axis=2)
