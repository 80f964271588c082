"""A small perceptron that corrects the ridge, and predicts its own error.

It is written on NumPy: at this size that trains faster than torch starts.
"""

from itertools import pairwise

import cv2
import numpy as np

from msi_fill.errors import FitError
from msi_fill.methods.regression.features import Tuning
from msi_fill.methods.regression.ridge import Examples

SQUARES = 32  # in a batch
HUBER = 0.7
DECAY = 0.4
WARM_UP = 15
TYPICAL_PIXELS = 30_000  # `steps` is for this many; it grows with the square root
LIMIT = 4  # on the inputs

Network = list[tuple[np.ndarray, np.ndarray]]  # each layer's (input, output) weights and bias


def activations(network: Network, inputs: np.ndarray) -> list[np.ndarray]:
    """From (pixel, feature) inputs. The last is (pixel, band + 1), and ends in the logarithm of the expected error."""
    found = [inputs]
    for weights, bias in network:
        if len(found) > 1:
            cv2.threshold(found[-1], 0, 0, cv2.THRESH_TOZERO, found[-1])  # several times as fast as np.maximum
        found.append(found[-1] @ weights)
        found[-1] += bias
    return found


def train(
    examples: Examples,
    usable: np.ndarray,
    tuning: Tuning,
    targets: np.ndarray,
    rng: np.random.Generator,
    width: int,
    steps: int,
    rate: float,
) -> Network:
    """AdamW on a Huber loss, in which a square's shared error counts little."""
    size, rate = tuning.network_size, rate / tuning.network_size
    widths = max(round(size * width), 1), max(round(size * width * 2 / 3), 1)
    steps = max(round(tuning.effort * steps * min(np.sqrt(np.count_nonzero(usable) / TYPICAL_PIXELS), 3)), 1)
    unit = np.float32(max(targets[usable][::7].std(), 1e-6))
    sizes = [examples.inputs.shape[1], *widths, targets.shape[1] + 1]
    shapes = [shape for pair in pairwise(sizes) for shape in (pair, pair[1:])]
    ends = np.cumsum([np.prod(shape) for shape in shapes])
    parameters, gradient, momentum, variance, decaying = np.zeros((5, ends[-1]), np.float32)

    def as_layers(flat: np.ndarray) -> Network:
        parts = [part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)]
        return list(zip(parts[::2], parts[1::2], strict=True))

    network, gradients = as_layers(parameters), as_layers(gradient)
    for weights, _ in network[:-1]:
        weights[:] = rng.standard_normal(weights.shape) / np.sqrt(len(weights))
    for weights, _ in as_layers(decaying):
        weights[:] = DECAY
    squares = examples.squares(usable, 2 if len(usable) > 200_000 else 1)
    batch = SQUARES * squares.shape[1]
    noise = tuning.noise * rng.standard_normal((2 * batch, sizes[0]), np.float32)
    ones = np.ones(batch, np.float32)

    for step in range(1, steps + 1):
        rows = squares[rng.integers(len(squares), size=SQUARES)]
        inputs = examples.inputs.take(rows.ravel(), axis=0).clip(-LIMIT, LIMIT)
        inputs += noise[(start := rng.integers(batch)) : start + batch]
        layers = activations(network, inputs)
        outputs = layers[-1].reshape(*rows.shape, -1)
        wanted = targets.take(rows, axis=0) / unit
        signal = _loss_gradient(outputs, wanted, usable[rows], tuning.discount).reshape(batch, -1)
        for layer in reversed(range(len(gradients))):
            np.matmul(layers[layer].T, signal, out=gradients[layer][0])
            np.matmul(ones, signal, out=gradients[layer][1])
            if layer:
                signal = signal @ network[layer][0].T
                signal *= layers[layer] > 0
        pace = rate * min(step / WARM_UP, 1, 2 * (1 - (step - 1) / steps))
        momentum += 0.1 * (gradient - momentum)
        variance += 0.01 * (gradient * gradient - variance)
        unbiased = (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        parameters -= pace * (unbiased * momentum / (np.sqrt(variance) + 1e-6) + decaying * parameters)

    if not np.isfinite(parameters).all():
        raise FitError("the fit diverged; lower internal.rate")
    weights, bias = network[-1]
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
