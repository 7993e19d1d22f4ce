from itertools import permutations
from statistics import mean

import pytest
import torch
from sklearn.metrics import average_precision_score

from data_pipelines.dataset.scan import ScannedSample
from data_pipelines.sample import Sample
from vlp.evaluation import chance
from vlp.evaluation.tasks.retrieval import Gallery


def test_retrievals_chance_is_the_mean_over_every_ranking():
    owners = [0, 0, 0, 1, 2, 2]
    scanned = [ScannedSample(Sample(str(n), b"", ("a",) * owners.count(n)), (0, n)) for n in range(3)]
    levels = Gallery.of(scanned, False).result(torch.zeros(6).long(), torch.zeros(3).long(), {}).chance
    for k in (1, 5, 10):
        hits = [image in ranking[:k] for ranking in permutations(owners) for image in range(3)]
        assert levels[f"image_to_text_r{k}"] == pytest.approx(mean(hits))
        assert levels[f"text_to_image_r{k}"] == pytest.approx(min(k, 3) / 3)


def test_average_precisions_chance_is_the_mean_over_every_ranking():
    classes = [(1, 0, 0, 0, 0), (1, 1, 1, 0, 0)]
    means = [mean(average_precision_score(order, range(5)) for order in set(permutations(row))) for row in classes]
    assert chance.mean_average_precision(5, [1, 3]) == pytest.approx(mean(means))
