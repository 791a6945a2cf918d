"""LARS trains a convolutional net on handwritten digits with the whole training set as one batch.

The data is scikit-learn's copy of the UCI optical digits, by E. Alpaydin and C. Kaynak.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

from opforge.ops import FusedLARS

TRAINING_IMAGES = 1400


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    training, held_out = torch.randperm(len(images)).split(TRAINING_IMAGES)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = FusedLARS(model.named_parameters(), lr=2.0, lars_coeff=0.01, exclude_from_weight_decay=["bias"])
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, steps, power=2)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[training]), labels[training])
        loss.backward()
        optimizer.step()
        schedule.step()
    accuracy = (model.eval()(images[held_out]).argmax(1) == labels[held_out]).float().mean()
    print(f"backend {', '.join(optimizer.backends)}, batch {len(training)}, held-out accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
