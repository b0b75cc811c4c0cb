"""Whisper: two convolutions over a spectrogram, and then BART's layers with their norms first."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from bentobelt.families import bart
from bentobelt.families.config import Config
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Parameter, Value

TAPS = 3
STRIDE = 2  # of the second convolution
FRAMES = 2 * TAPS - 1  # that one of its results depends on


def rows_of(spectrogram: NDArray[np.float32]) -> NDArray[np.float32]:
    """From [frames, bins] to the encoder's rows: each position's frames, and 0 if the second convolution pads it."""
    frames, bins = spectrogram.shape
    padded = np.pad(spectrogram, ((FRAMES // 2, FRAMES // 2 - 1), (0, 0))).ravel()
    rows = np.ones((frames // STRIDE, FRAMES * bins + 1), np.float32)
    rows[:, :-1] = sliding_window_view(padded, FRAMES * bins)[:: STRIDE * bins]
    rows[0, -1] = 0
    return rows


def convolutions(config: Config) -> Value:
    bins = config.num_mel_bins
    given = nodes.Input((), FRAMES * bins + 1)
    windows = [nodes.Slice((given,), TAPS * bins, start=tap * bins) for tap in range(TAPS)]
    before, own, after = (ops.activation(ops.conv(x, "encoder.conv1", config.d_model, TAPS), "gelu") for x in windows)
    before = ops.mul(before, nodes.Slice((given,), 1, start=FRAMES * bins))
    return ops.activation(
        ops.conv(ops.join(ops.join(before, own), after), "encoder.conv2", config.d_model, TAPS), "gelu"
    )


def stack(config: Config, x: Value, positions: int, source: Value | None) -> Value:
    name = "decoder" if source else "encoder"
    x = ops.add(x, ops.positions(Parameter(f"{name}.embed_positions.weight", (positions, x.width))))
    return ops.layer_norm(bart.layers(config, x, source, pre_norm=True, key_bias=False), f"{name}.layer_norm", bart.EPS)


def model(config: Config) -> Value:
    source = stack(config, convolutions(config), config.max_source_positions, None)
    x = stack(config, ops.embed("shared", config.vocab_size, config.d_model), config.max_target_positions, source)
    return ops.head(x, "proj_out", config.vocab_size, tied_to="shared")
