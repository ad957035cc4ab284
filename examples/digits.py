"""Trains a small convolutional network on scikit-learn's handwritten digits, or on a folder of IDX files."""

import argparse
import gzip
import math
import time
import zlib
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import einloom as el
import einloom.nn.functional as F
from einloom import nn

IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def network(height, width, classes):
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64 * (height // 4) * (width // 4), 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )


def training_step(model, optimiser):
    @el.jit
    def step(images, labels):
        loss, grads = el.value_and_grad(lambda model: F.cross_entropy(model(images), labels))(model)
        optimiser.step(grads)
        return loss

    return step


def read_idx(path):
    data = path.read_bytes()
    try:
        data = gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if len(data) < 4 or data[:2] != b"\0\0" or data[2] not in IDX_TYPES or len(data) < 4 + 4 * data[3]:
        raise ValueError(f"{path} is not an IDX file")
    dtype, shape = np.dtype(IDX_TYPES[data[2]]), np.frombuffer(data, ">u4", data[3], 4).tolist()
    start = 4 + 4 * len(shape)
    if len(data) - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{path} should hold an array of shape {shape}, but has {len(data) - start} bytes of data")
    return np.frombuffer(data, dtype, offset=start).reshape(shape)


def find_idx(folder, splits, kind):
    """Finds MNIST's names in any of their spellings, such as train-images-idx3-ubyte.gz or t10k-labels.idx1-ubyte."""
    for path in sorted(folder.rglob("*")):
        name = path.name.lower()
        if path.is_file() and not name.startswith(".") and kind in name and any(split in name for split in splits):
            return read_idx(path)
    raise ValueError(f"{folder} has no IDX file with {splits[0]!r} and {kind!r} in its name")


def load(folder):
    """Training images, test images, training labels and test labels."""
    if folder is None:
        digits = load_digits()
        return train_test_split(digits.images, digits.target, test_size=0.2, random_state=0, stratify=digits.target)
    images, labels = (
        [find_idx(folder, splits, kind) for splits in (("train",), ("t10k", "test"))] for kind in ("images", "labels")
    )
    for x, y in zip(images, labels):
        if x.ndim != 3 or y.shape != x.shape[:1] or x.shape[1:] != images[0].shape[1:] or min(x.shape[1:]) < 4:
            raise ValueError(f"images of shape {x.shape} and labels of shape {y.shape} do not make a data set")
        if not len(y) or y.min() < 0:
            raise ValueError("each split needs at least one label, and none may be negative")
    return *images, *labels


def draw(path, losses, images, labels, predictions):
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subfigures(1, 2)
    left.subplots().set(title="training loss", xlabel="step", yscale="log")
    left.axes[0].plot(losses, linewidth=0.7)
    right.suptitle("predictions on test images (red: wrong)")
    wrong = np.flatnonzero(predictions != labels)[:4]
    shown = [*np.flatnonzero(predictions == labels)[: 18 - len(wrong)], *wrong]
    for axes in right.subplots(3, 6).flat:
        axes.axis("off")
    for axes, row in zip(right.axes, shown):
        axes.imshow(images[row, 0], cmap="gray_r")
        axes.set_title(predictions[row], color="black" if predictions[row] == labels[row] else "red")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder of IDX files, as MNIST has")
    parser.add_argument("--epochs", type=int, help="default: 30 for the digits, 3 for --data")
    parser.add_argument("--picture", type=Path, default=Path("digits.png"))
    options = parser.parse_args()
    try:
        train_x, test_x, train_y, test_y = load(options.data)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    mean, spread = train_x.mean(), train_x.std() or 1
    train_x, test_x = (((x[:, None] - mean) / spread).astype(np.float32) for x in (train_x, test_x))
    train_y, test_y = train_y.astype(np.int64), test_y.astype(np.int64)
    batch, epochs = (64, options.epochs or 3) if options.data else (32, options.epochs or 30)

    el.manual_seed(0)
    model = network(*train_x.shape[2:], classes=int(max(train_y.max(), test_y.max())) + 1)
    optimiser = el.optim.Adam(model.parameters())
    step = training_step(model, optimiser)

    shuffle, count = np.random.default_rng(0), max(len(train_x) // batch, 1)
    batches = [
        rows for _ in range(epochs) for rows in np.split(shuffle.permutation(len(train_x))[: count * batch], count)
    ]
    losses, started = [], time.perf_counter()
    for number, rows in enumerate(progress := tqdm(batches, unit="step")):
        optimiser.param_groups[0]["lr"] = 3e-3 * (1 - number / len(batches))  # a new rate compiles nothing
        losses.append(step(train_x[rows], train_y[rows]).item())
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    print(f"{len(batches)} steps in {time.perf_counter() - started:.1f} s, compiling included")

    predict = el.jit(lambda images: model(images).argmax(1))
    predictions = np.concatenate([predict(test_x[start : start + 500]) for start in range(0, len(test_x), 500)])
    draw(options.picture, losses, test_x, test_y, predictions)
    print(f"saved {options.picture}")
    print(f"test accuracy: {np.mean(predictions == test_y):.4f}")


if __name__ == "__main__":
    main()
