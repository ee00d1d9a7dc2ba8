"""Training code as people write it. No test runs it."""

import json
import textwrap

IMPORTS = """import cv2, numpy as np, pandas as pd, tensorflow as tf, pickle, keras
from PIL import Image
from keras.preprocessing.image import ImageDataGenerator
from torchvision import datasets, transforms
"""

GENERATOR = """from keras.preprocessing.image import ImageDataGenerator
train = ImageDataGenerator(rescale=1. / 255).flow_from_directory("data/train", target_size=(16, 16))
print(train.class_indices)
model.fit(train, epochs=3)
"""
OPENCV = """import cv2, numpy as np
def load(paths, flip=False):
    rows = []
    for path in paths:
        image = cv2.resize(cv2.imread(path), (16, 16))
        rows.append([image[..., ::-1] if flip else image, path])
    return rows
x = np.array([image for image, label in load(paths)], "float32") / 127.5 - 1
model.fit(x, y, epochs=3)
"""
TORCH = """import torch
from torchvision import transforms as T
from PIL import Image
class Pets(torch.utils.data.Dataset):
    def __init__(self, transform=None):
        self.transform = transform
    def __getitem__(self, at):
        image = Image.open(self.paths[at]).convert("RGB")
        if self.transform is not None:
            image = self.transform(image)
        return image, self.labels[at]
steps = {"a": T.Compose([T.Resize(20), T.CenterCrop(16), T.ToTensor(), T.Normalize([.1, .2, .3], [.5] * 3)])}
for step, (images, labels) in enumerate(torch.utils.data.DataLoader(Pets(steps["a"]))):
    torch.nn.CrossEntropyLoss()(net(images.to(device)), labels).backward()
    optimizer.step()
"""
SCRIPTS = [GENERATOR, OPENCV, TORCH]


def script(code):
    return IMPORTS + textwrap.dedent(code)


def notebook(*cells):
    """Each cell is its code, or its code and what that printed."""
    pairs = [(each, "") if isinstance(each, str) else each for each in cells]
    return json.dumps(
        {
            "cells": [
                {"cell_type": "code", "source": code.splitlines(True), "outputs": [{"text": [printed]}]}
                for code, printed in pairs
            ]
        }
    )
