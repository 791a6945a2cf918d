"""Row-wise Adam trains skip-gram word embeddings on the language reference that ships with Python."""

import argparse
import re
import statistics
from collections import Counter
from pydoc_data.topics import topics

import torch
from torch import nn

from opforge.ops import RowWiseSparseAdam

BATCH = 2048
NEGATIVES = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps

    torch.manual_seed(0)
    words = re.findall(r"[a-z]+", " ".join(topics.values()).lower())
    vocabulary = {word: index for index, (word, count) in enumerate(Counter(words).most_common()) if count >= 5}
    text = torch.tensor([vocabulary[word] for word in words if word in vocabulary])
    centres, contexts = (nn.Embedding(len(vocabulary), 48, sparse=True) for _ in range(2))
    nn.init.normal_(centres.weight, std=0.1)
    nn.init.zeros_(contexts.weight)
    optimizer = RowWiseSparseAdam([centres.weight, contexts.weight], lr=0.02)

    losses = []
    targets = torch.tensor([1.0] + [0.0] * NEGATIVES).expand(BATCH, -1)
    for _ in range(steps):
        places = torch.randint(2, len(text) - 2, (BATCH, 1 + NEGATIVES))
        centre = centres(text[places[:, 0] + torch.tensor([-2, -1, 1, 2]).repeat(BATCH // 4)])
        scores = (contexts(text[places]) * centre[:, None]).sum(-1)
        loss = nn.functional.binary_cross_entropy_with_logits(scores, targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    print(f"backend {', '.join(optimizer.backends)}, loss {losses[0]:.3f} -> {statistics.mean(losses[-10:]):.3f}")
    directions, names = nn.functional.normalize(centres.weight.detach()), list(vocabulary)
    for word in ("integer", "exception", "left"):
        nearest = (directions @ directions[vocabulary[word]]).topk(6).indices[1:]
        print(f"{word}: {', '.join(names[index] for index in nearest)}")


if __name__ == "__main__":
    main()
