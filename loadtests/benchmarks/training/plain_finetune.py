"""The rival of `convserve train`: a timm network, fine-tuned whole on class folders and exported, with no convserve.

Usage: python plain_finetune.py TRAIN_FOLDER TIMM_NAME EPOCHS LEARNING_RATE OUT.onnx
"""

import functools
import sys
from typing import Any

import timm
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import datasets, transforms  # type: ignore[import-untyped]

BATCH_SIZE, SIZE = 32, 224


@functools.cache
def load(path: str) -> Image.Image:
    with Image.open(path) as image:
        return ImageOps.cover(image.convert("RGB"), (288, 288))


def main(folder: str, name: str, epochs: int, learning_rate: float, out: str) -> None:
    torch.manual_seed(0)
    images = datasets.ImageFolder(folder, loader=load)
    network: Any = timm.create_model(name, pretrained=True, num_classes=len(images.classes))
    images.transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(SIZE, (0.5, 1), interpolation=Image.Resampling.BICUBIC),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]),
        ]
    )
    batches = DataLoader(images, BATCH_SIZE, shuffle=True, drop_last=True)

    # The new head starts at zero and learns faster, so that its first errors do not wreck the pretrained weights.
    head = list(network.get_classifier().parameters())
    for weights in head:
        torch.nn.init.zeros_(weights)
    body = [weights for weights in network.parameters() if all(weights is not each for each in head)]
    network.to(memory_format=torch.channels_last).train()
    optimiser = torch.optim.AdamW([{"params": body}, {"params": head}], weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, [learning_rate, 10 * learning_rate], total_steps=epochs * len(batches), pct_start=0.2
    )
    has_bf16 = torch.cpu._is_avx512_bf16_supported()
    for epoch in range(1, epochs + 1):
        for pixels, classes in batches:
            optimiser.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
                logits = network(pixels.to(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(logits, classes, label_smoothing=0.1)
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            schedule.step()
        print(f"{name}, epoch {epoch} of {epochs}: loss {loss.item():.2f}", flush=True)

    network.to(memory_format=torch.contiguous_format).eval()
    example, batch = torch.zeros(2, 3, SIZE, SIZE), {0: torch.export.Dim("N")}
    torch.onnx.export(network, (example,), out, input_names=["input"], dynamic_shapes=(batch,), external_data=False)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]), sys.argv[5])
