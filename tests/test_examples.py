import crf
import gcn
import kmeans
import numpy as np
from checks import assert_close, python
from sklearn.cluster import KMeans

import einloom as el


def test_the_crf_equals_brute_force():
    assert python(crf.__file__).count("equal to brute force") == 3


def test_the_crf_handles_a_single_step(rng):
    emissions, transitions = rng.standard_normal((1, 2, 3)), rng.standard_normal((3, 3))
    found = crf.log_partition(emissions, transitions), crf.marginals(emissions, transitions)
    assert_close([*found, crf.viterbi(emissions, transitions)[0]], crf.brute_force(emissions, transitions))


def test_kmeans_matches_scikit_learn(rng):
    truth = rng.standard_normal((200, 16)) * 3 + 100
    points = (truth[np.arange(5000) % 200] + rng.standard_normal((5000, 16)) / 2).astype(np.float32)
    reference = KMeans(200, init=points[:200], n_init=1, max_iter=1).fit(points)
    assert_close(kmeans.iterate(points, points[:200]), reference.cluster_centers_)


def test_kmeans_on_a_million_points_needs_little_memory():
    points, centres = np.zeros((1_000_000, 64), np.float32), np.zeros((1000, 64), np.float32)
    assert el.explain(kmeans.iterate, points, centres).memory < 20e6


def test_the_graph_network_finds_the_two_factions(capsys):
    gcn.main()
    assert float(capsys.readouterr().out.split()[-1]) >= 0.9
