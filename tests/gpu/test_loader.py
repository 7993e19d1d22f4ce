"""The copy of batches to a GPU, and the resize there."""

from collections import deque
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from data_pipelines.streaming.batch import tensors_of
from data_pipelines.streaming.device_copy import DeviceCopier
from data_pipelines.transforms import crops
from data_pipelines.transforms.preprocess import resized
from tests.gpu.device import DEVICE, cases
from tests.support import runs
from vlp.train import setup
from vlp.train.training_data import open_stream

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs Triton's kernels or CUDA's streams")


@pytest.mark.parametrize("interpolation", cases("bicubic", "bilinear"))
@pytest.mark.parametrize("in_triton", [False, pytest.param(True, marks=needs_cuda)])
def test_the_device_resizes_to_the_workers_pixels(monkeypatch, interpolation, in_triton):
    monkeypatch.setattr(crops, "_has_resize_kernel", lambda _: in_triton)
    random = np.random.default_rng(0)
    shapes = [(1, 1), (224, 224), (392, 30), *random.integers(100, 296, (40, 2)).tolist()]
    images = [random.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    on_device = crops.Crops.pack(images, 224, interpolation).map(lambda tensor: tensor.to(DEVICE))
    expected = torch.stack([resized(torch.from_numpy(image), 224, 224, interpolation) for image in images])
    assert torch.equal(on_device.resize().cpu(), expected)


@needs_cuda
def test_batches_arrive_whole_while_the_device_is_busy():
    recipe = runs.tiny("data.workers=2", "train.micro_batch_size=16")
    loader = setup.build_loader(recipe, open_stream(recipe), setup.starting_module(recipe), torch.device(DEVICE))
    matrix, arrived = torch.randn(8192, 8192, device=DEVICE), []
    for (batch,) in loader.steps(1, 12):
        torch.mm(matrix, matrix)  # The host runs ahead, so the next copies start before this batch is read.
        arrived.append(batch.map(torch.clone))
    assert crops._has_resize_kernel(loader.device)
    for step, batch in enumerate(arrived, start=1):
        pairs = zip(tensors_of(batch), tensors_of(loader.read(step, loader.slots[0])), strict=True)
        assert all(torch.equal(actual.cpu(), expected) for actual, expected in pairs)

    images = torch.randint(256, (151, 224, 224, 3), dtype=torch.uint8)  # Large enough for several threads to pin.
    with closing(DeviceCopier(loader.device, waiting=1)) as copier:
        (batch,) = copier.send(deque([copier.hold(replace(loader.read(1, loader.slots[0]), images=images))]))()
    assert torch.equal(batch.images.cpu(), images)
