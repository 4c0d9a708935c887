"""Threads, DataLoader workers, and training in two processes."""

import copy
import datetime
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import fastconvlstm
from fastconvlstm import ConvLSTM, ConvLSTMCell, compat
from fastconvlstm.ops import deferral
from fastconvlstm.ops.backends import choose_backend
from tests.agreement import assert_same, with_gradients


def test_threads_share_a_layer_and_a_cell():
    layer, cell = ConvLSTM(3, 8), ConvLSTMCell(8, 8)
    inputs = [torch.randn(3, 2, 3, 10 + index % 3, 12) for index in range(24)]

    def run(frames):
        return with_gradients(cell(layer(frames)[0][-1]), layer, cell)

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(run, inputs)), [run(frames) for frames in inputs])


def test_a_forced_backend_stays_on_its_thread():
    with fastconvlstm.backend("reference"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(choose_backend, torch.device("cpu")).result() == "cpu"
    assert choose_backend(torch.device("cpu")) == "cpu"


class Features(torch.utils.data.Dataset):
    def __init__(self):
        self.layer, self.clips = ConvLSTM(3, 16), torch.randn(4, 3, 3, 32, 32)

    def __len__(self):
        return len(self.clips)

    @torch.no_grad()
    def __getitem__(self, index):
        return self.layer(self.clips[index])[0]


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_dataloader_workers_after_the_parent_has_used_threads(start_method):
    features, threads = Features(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = [features[index] for index in range(4)]
        workers = {"num_workers": 1, "multiprocessing_context": start_method, "timeout": 120}
        assert_same(list(DataLoader(features, batch_size=None, **workers)), expected)
    finally:
        torch.set_num_threads(threads)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = ConvLSTM(3, 5, 3, 2, peephole=True, batch_first=True)
        self.middle = compat.ConvLSTM(5, 4, 3, 1, batch_first=True)
        self.decoder = ConvLSTMCell(4, 4)

    def forward(self, clips):
        (output,), (state,) = self.middle(self.encoder(clips)[0].mul_(2))
        return self.decoder(output[:, 0], self.decoder(output[:, 1], state))[0]


def train(model, clips):
    optimiser = torch.optim.SGD(model.parameters(), 1.0)
    for _ in range(3):
        optimiser.zero_grad()
        (model(clips) - 0.5).square().mean().backward()
        optimiser.step()


def train_on_two_ranks(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    torch.manual_seed(0)
    alone, clips = Model(), torch.randn(4, 3, 3, 6, 7)
    replicated, sharded = copy.deepcopy(alone), copy.deepcopy(alone)
    train(alone, clips)
    deferral._COST_PER_FACTOR = deferral._COST_PER_STEP = 0  # The cell's steps share a gradient.

    train(nn.parallel.DistributedDataParallel(replicated), clips.chunk(2)[rank])
    assert_same(list(replicated.parameters()), list(alone.parameters()))

    mesh = init_device_mesh("cpu", (2,))
    for module in (*sharded.children(), sharded):
        fully_shard(module, mesh=mesh)
    train(sharded, clips.chunk(2)[rank])
    assert_same([each.full_tensor() for each in sharded.parameters()], list(alone.parameters()))

    sharded.decoder.reset_parameters()
    assert sharded.decoder.bias.full_tensor().tolist() == [0] * 4 + [1] * 4 + [0] * 8
    dist.barrier()
    os._exit(0)  # Gloo's threads sometimes abort an interpreter that is shutting down.


def test_ddp_and_fsdp_train_as_one_process_does(tmp_path, monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    torch.multiprocessing.spawn(train_on_two_ranks, (tmp_path / "store",), nprocs=2)
