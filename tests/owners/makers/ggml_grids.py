"""Write the grids of ggml's IQ types as the GGUF reader embeds them.

Usage: python -m makers.ggml_grids ../../src/files/formats/gguf/iq_grids.bin
"""

import sys
from pathlib import Path

import numpy as np
from gguf import quants

KINDS = (quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S, quants.IQ1_S)


def main() -> None:
    """Give each point 16 bits, with the index of a level for each of its values."""
    points = []
    for kind in KINDS:
        kind.init_grid()
        levels = np.searchsorted(kind.grid_map, np.reshape(kind.grid, kind.grid_shape))
        shifts = (len(kind.grid_map) - 1).bit_length() * np.arange(kind.grid_shape[1])
        points.append((levels << shifts).sum(axis=1).astype("<u2"))
    Path(sys.argv[1]).write_bytes(np.concatenate(points).tobytes())


if __name__ == "__main__":
    main()
