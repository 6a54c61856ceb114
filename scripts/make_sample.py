"""Write the bundled sample: the first 600 training and 100 test images of each Fashion-MNIST class.

Usage: python scripts/make_sample.py FOLDER_WITH_THE_FOUR_IDX_GZ_FILES
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from torchvision.datasets import FashionMNIST

TARGET = Path(__file__).parents[1] / "src/classlab/data/sample/fashion_mnist.npz"


def read(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main(folder: Path) -> None:
    arrays = {"classes": np.array(FashionMNIST.classes)}
    for split, prefix, per_class in (("train", "train", 600), ("test", "t10k", 100)):
        images = read(folder / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28, 1)
        labels = read(folder / f"{prefix}-labels-idx1-ubyte.gz", 8)
        chosen = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
        arrays |= {f"{split}_images": images[chosen], f"{split}_labels": labels[chosen]}
    np.savez_compressed(TARGET, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
