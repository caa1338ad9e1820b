#!/usr/bin/env python3
"""Cut scikit-image's photographs into crops, and score PyTorch's int8 PTQ of ResNet-18 on them.

Usage: python vision_ptq.py FOLDER
Writes FOLDER/calibration, FOLDER/tuning and FOLDER/evaluation, for the vision example to read too.
No photograph is in two of them. Needs torch, timm, scikit-image and pillow.
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import skimage
import timm
import torch
from PIL import Image
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import convert_fx, convert_to_reference_fx, prepare_fx

SIDE = 224
BATCH = 8
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# The crops of each photograph, and the photographs.
SPLITS = {
    "calibration": (16, "astronaut.png brick.png coins.png ihc.png rocket.jpg grass.png"),
    "tuning": (64, "gravel.png retina.jpg clock_motion.png page.png"),
    "evaluation": (200, "camera.png chelsea.png coffee.png motorcycle_left.png moon.png"),
}


def cut(folder: Path, count: int, names: str) -> torch.Tensor:
    """Write seeded square crops, and return them as the model takes them."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    crops: list[tuple[str, Image.Image]] = []
    for name in names.split():
        photo = Image.open(Path(skimage.__file__).parent / "data" / name).convert("RGB")
        for _ in range(count):
            side = int(min(photo.size) * rng.uniform(0.4, 1))
            left, top = (int(rng.integers(size - side + 1)) for size in photo.size)
            crop = photo.crop((left, top, left + side, top + side)).resize((SIDE, SIDE))
            crops.append((f"{len(crops) % count:03}-{Path(name).stem}.png", crop))
    crops.sort(key=lambda named: named[0])
    for name, crop in crops:
        crop.save(folder / name)
    pixels = (np.stack([crop for _, crop in crops]) / 255 - MEAN) / DEVIATION
    return torch.from_numpy(pixels).float().permute(0, 3, 1, 2)


def choices(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    """Give the model's first choice for each image."""
    return torch.cat([model(batch).argmax(1) for batch in images.split(BATCH)])


def main() -> None:
    """Print the top-1 agreement, in percent, for each of PyTorch's default settings."""
    images = {name: cut(Path(sys.argv[1]) / name, *split) for name, split in SPLITS.items()}
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    torch.set_grad_enabled(False)
    expected = {name: choices(model, images[name]) for name in ("tuning", "evaluation")}
    # x86's activations have 7 bits. oneDNN's have 8, which overflow its kernels on processors
    # without VNNI, so those are simulated in floats.
    for engine, convert in (("x86", convert_fx), ("onednn", convert_to_reference_fx)):
        mapping = quantization.get_default_qconfig_mapping(engine)
        prepared = prepare_fx(copy.deepcopy(model), mapping, (images["calibration"][:1],))
        choices(prepared, images["calibration"])
        converted, line = convert(prepared), {"torch": torch.__version__, "engine": engine}
        for name, floats in expected.items():
            line[name] = 100 * int((choices(converted, images[name]) == floats).sum()) / len(floats)
        sys.stdout.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    main()
