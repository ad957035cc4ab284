"""Image classification with a ResNet checkpoint. Prints the five likeliest labels of each image."""

import argparse
from typing import ClassVar

import numpy as np
import pretrained
from PIL import Image, ImageOps

import einloom as el
import einloom.nn.functional as F
from einloom import nn

MODEL = "microsoft/resnet-50"


def convolution(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential({"convolution": conv, "normalization": nn.BatchNorm2d(outputs)})


class Bottleneck(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        narrow = outputs // 4
        self.shortcut = nn.Identity() if (inputs, stride) == (outputs, 1) else convolution(inputs, outputs, 1, stride)
        steps = (inputs, narrow, 1), (narrow, narrow, 3, stride), (narrow, outputs, 1)
        self.layer = nn.ModuleList(convolution(*step) for step in steps)

    def forward(self, x):
        reduce, mix, expand = self.layer
        return F.relu(expand(F.relu(mix(F.relu(reduce(x))))) + self.shortcut(x))


class ResNet(nn.Module):
    supported: ClassVar = {
        "model_type": "resnet",
        "layer_type": "bottleneck",
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }
    renames: ClassVar = {
        r"resnet\.embedder\.embedder": "stem",
        r"resnet\.encoder\.|layers\.": "",
        r"classifier\.1": "head",
    }

    def __init__(self, config):
        super().__init__()
        widths, self.stages = [config.embedding_size, *config.hidden_sizes], nn.Sequential()
        self.stem = convolution(config.num_channels, widths[0], 7, 2)
        for number, (depth, inputs, outputs) in enumerate(zip(config.depths, widths, widths[1:])):
            rest = (Bottleneck(outputs, outputs, 1) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(Bottleneck(inputs, outputs, 2 if number else 1), *rest))
        self.head = nn.Linear(widths[-1], len(config.id2label))

    def forward(self, images):
        return self.head(self.stages(F.max_pool2d(F.relu(self.stem(images)), 3, 2, 1)).mean((2, 3)))


@el.jit
def classify(model, images):
    """The logits of each image."""
    return model(images)


def prepare(image, settings):
    """Resizes an image, crops its centre and standardises its colours, as the model's `settings` say."""
    image = ImageOps.exif_transpose(image).convert("RGB")
    side = settings.size["shortest_edge"] if isinstance(settings.size, dict) else settings.size
    width, height = (int(int(side / settings.crop_pct) * size / min(image.size)) for size in image.size)
    left, top = (width - side) // 2, (height - side) // 2
    pixels = np.asarray(image.resize((width, height), settings.resample))[top : top + side, left : left + side]
    return ((pixels / 255 - settings.image_mean) / settings.image_std).astype(np.float32).transpose(2, 0, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+")
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    options = parser.parse_args()
    model, labels = pretrained.load(ResNet, options.model), pretrained.settings(options.model).id2label
    settings = pretrained.settings(options.model, "preprocessor_config.json")
    for path in options.images:
        with Image.open(path) as image:
            logits = classify(model, prepare(image, settings)[None])[0]
        print(path)
        for share, label in zip(*(each.tolist() for each in logits.softmax(0).topk(min(5, len(labels))))):
            print(f"  {share:6.1%}  {labels[str(label)]}")


if __name__ == "__main__":
    main()
