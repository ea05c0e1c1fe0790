"""A hand-built GCN on two noisy communities, trained by SVI and by backprop from the same start."""

import torch
from torch import Tensor, nn

import svi_ext
from svi_ext.nn import SVIGCNConv, SVILinear


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # The activation goes inside the layer; F.relu(layer(x)) would be plain backprop.
        self.conv = SVIGCNConv(16, 32, activation="relu", norm="batch", dropout=0.2)
        self.head = SVILinear(32, 2, activation=None)  # logits, for cross-entropy

    def forward(self, x: Tensor, graph: svi_ext.Graph) -> Tensor:
        return self.head(self.conv(x, graph))


def main() -> None:
    torch.manual_seed(0)
    labels = torch.arange(1000) % 2
    pairs = torch.randint(1000, (2, 8000))
    pairs = pairs[:, (labels[pairs[0]] == labels[pairs[1]]) | (torch.rand(8000) < 0.2)]
    graph = svi_ext.Graph.from_edge_index(torch.cat([pairs, pairs.flip(0)], 1), 1000)
    x = torch.randn(1000, 16) + 0.4 * labels[:, None]

    for rule in ("svi", "backprop"):
        torch.manual_seed(1)
        model = svi_ext.set_rule(Net(), rule)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
        for _ in range(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x, graph)[:200], labels[:200]).backward()
            optimizer.step()
        with torch.no_grad():
            correct = model.eval()(x, graph).argmax(1) == labels
        print(f"{rule}: held-out accuracy {correct[200:].float().mean():.3f}")


if __name__ == "__main__":
    main()
