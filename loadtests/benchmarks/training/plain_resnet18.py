"""The yardstick: ResNet-18 on CIFAR-10 class folders, as a torchvision tutorial would write it. Prints the top-1.

Usage: python plain_resnet18.py DATA EPOCHS
"""

import os
import sys

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms  # type: ignore[import-untyped]


def main(data: str, epochs: int) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain = [transforms.ToTensor(), transforms.Normalize((0.491, 0.482, 0.447), (0.247, 0.243, 0.262))]
    augmented = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), *plain]
    train_set = datasets.ImageFolder(f"{data}/train", transforms.Compose(augmented))
    test_set = datasets.ImageFolder(f"{data}/test", transforms.Compose(plain))
    workers = min(2, (os.cpu_count() or 1) - 1)
    train = DataLoader(train_set, batch_size=128, shuffle=True, num_workers=workers)
    test = DataLoader(test_set, batch_size=256, num_workers=workers)

    network = models.resnet18(num_classes=len(train_set.classes)).to(device)
    optimiser = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=0.1, total_steps=epochs * len(train))
    for _ in range(epochs):
        for images, classes in train:
            optimiser.zero_grad()
            loss = torch.nn.functional.cross_entropy(network(images.to(device)), classes.to(device))
            loss.backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            schedule.step()

    network.eval()
    with torch.no_grad():
        right = sum(int((network(images.to(device)).argmax(1).cpu() == classes).sum()) for images, classes in test)
    print(right / len(test_set))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
