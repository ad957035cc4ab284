"""A linear-chain CRF: one recurrence gives the partition function, the marginals and the best path.

`emissions` is (steps, batch, tags). `transitions[i, j]` scores tag j after tag i, and -inf forbids it.
"""

import itertools
import math

import numpy as np

import einloom as el

STEP = "batch before, before tag -> batch tag"


@el.jit
def log_partition(emissions, transitions):
    def step(scores, emission):
        return el.einsum(STEP, scores, transitions, combine="add", reduce="logsumexp") + emission, None

    return el.scan(step, emissions[0], emissions[1:])[0].logsumexp(1)


@el.jit
def marginals(emissions, transitions):
    """The probability of each tag at each step is the gradient of the log partition function."""
    return el.grad(lambda emissions: log_partition(emissions, transitions).sum())(emissions)


@el.jit
def viterbi(emissions, transitions):
    """The best path, as (steps, batch), and its score."""

    def step(scores, emission):
        return el.tropical(STEP, scores, transitions) + emission, scores

    def back(following, scores):
        tag = (scores + transitions.T[following]).argmax(1)
        return tag, tag

    final, history = el.scan(step, emissions[0], emissions[1:])
    score, last = final.max(1)
    return el.cat([el.scan(back, last, history, reverse=True)[1], last[None]]), score


def brute_force(emissions, transitions):
    """The same three results, from a list of every path."""
    steps, _, tags = emissions.shape
    paths = np.array(list(itertools.product(range(tags), repeat=steps)))
    scores = emissions[range(steps), :, paths].sum(1) + transitions[paths[:, :-1], paths[:, 1:]].sum(1)[:, None]
    total = np.logaddexp.reduce(scores)
    return total, np.einsum("pb,ptk->tbk", np.exp(scores - total), np.eye(tags)[paths]), paths[scores.argmax(0)].T


def main():
    rng = np.random.default_rng(0)
    emissions, transitions = rng.standard_normal((6, 2, 4)), rng.standard_normal((4, 4))
    transitions[0, 1] = transitions[2, 2] = transitions[:, 3] = -math.inf  # tag 3 can only start a path
    found = log_partition(emissions, transitions), marginals(emissions, transitions), viterbi(emissions, transitions)[0]
    for name, ours, exact in zip(
        ("log partition", "marginals", "best paths"), found, brute_force(emissions, transitions)
    ):
        np.testing.assert_allclose(ours, exact, atol=1e-12)
        print(f"{name}: equal to brute force")
    print(found[2].T)


if __name__ == "__main__":
    main()
