"""A graph convolutional network (Kipf and Welling, 2017) on Zachary's karate club, which NetworkX ships.

The club split in two. Told only the sides of its two leaders, the network predicts every other member's.
"""

import networkx as nx
import numpy as np

import einloom as el
import einloom.nn.functional as F
from einloom import nn


class GCN(nn.Module):
    def __init__(self, members, hidden, classes):
        super().__init__()
        self.features = nn.Parameter(el.randn(members, hidden) * 0.01)
        self.classify = nn.Linear(hidden, classes, bias=False)

    def forward(self, adjacency):
        return adjacency @ self.classify((adjacency @ self.features).tanh())


def normalised_adjacency(graph):
    """Each edge, and a loop at each node, divided by the roots of the degrees at its ends."""
    edges = el.sparse.from_scipy(nx.to_scipy_sparse_array(graph, dtype=np.float32, weight=None))
    edges = edges + el.sparse.spdiags(el.ones(len(graph)), [0], edges.shape, layout=el.sparse_csr)
    scale = (edges @ el.ones(len(graph))).rsqrt()
    return edges * scale * scale[:, None]


def main():
    el.manual_seed(0)
    graph = nx.karate_club_graph()
    adjacency, leaders = normalised_adjacency(graph), el.tensor([0, 33])
    sides = el.tensor([int(club == "Officer") for _, club in graph.nodes(data="club")])
    model = GCN(len(graph), 16, 2)
    optimiser = el.optim.Adam(model.parameters(), lr=0.01)

    @el.jit
    def step(adjacency):
        loss, grads = el.value_and_grad(lambda model: F.cross_entropy(model(adjacency)[leaders], sides[leaders]))(model)
        optimiser.step(grads)
        return loss

    for number in range(1, 101):
        loss = step(adjacency)
        if number % 25 == 0:
            print(f"step {number}: loss {loss.item():.4f}")
    right = (model(adjacency).argmax(1) == sides)[1:-1]
    print(f"accuracy on the other members: {right.float().mean().item():.3f}")


if __name__ == "__main__":
    main()
