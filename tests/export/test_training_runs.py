"""Whole training runs with exported kernels follow the original's."""

import copy
import subprocess
import sys
from functools import partial

import torch
from torch.testing import assert_close

from hotloop.evals.benchmarks import training
from hotloop.tools.export import kernel_source

RANK = """
import copy, sys, torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from kernel import ModelNew

rank = int(sys.argv[1])
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
for find_unused in (True, False):
    fast = ModelNew()
    fast.strict = True
    fast.unused.requires_grad_(find_unused)
    pair = fast, copy.deepcopy(fast._live_module)
    for module in pair:
        torch.manual_seed(rank)
        parallel = DistributedDataParallel(module, find_unused_parameters=find_unused)
        for _ in range(3):
            module.zero_grad()
            with parallel.no_sync():
                parallel(*torch.randn(2, 6, 8), torch.ones(8))[1].square().mean().backward()
            parallel(*torch.randn(2, 6, 8), torch.ones(8))[0].square().mean().backward()
            for weight in module.parameters():
                if weight.grad is not None:
                    weight.data -= 0.1 * (weight.grad + weight.data)
    torch.testing.assert_close(*[module.state_dict() for module in pair])
    weights = [torch.empty(8, 8), torch.empty(8, 8)]
    dist.all_gather(weights, fast.first.weight.detach())
    assert torch.equal(*weights)
dist.destroy_process_group()
"""


def test_two_ranks_under_ddp_agree_with_the_original(tmp_path, block, monkeypatch):
    (tmp_path / "kernel.py").write_text(kernel_source(*block))
    (tmp_path / "rank.py").write_text(RANK)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, "rank.py", str(rank)], cwd=tmp_path) for rank in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_transformer_follows_the_originals_loss_for_200_steps(tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other take most of the time
    setup = training.Setup(device="cpu", width=16, heads=2, layers=2, batch=4, length=8, vocabulary=16, autocast=False)
    original = training.new_model(setup)
    ours = training.losses(training.with_kernels(copy.deepcopy(original), setup, tmp_path), setup)
    theirs = training.losses(original, setup)
    assert len(ours) == 200 and theirs[-10:].mean() < 0.7 * theirs[0]
    assert_close(ours, theirs, rtol=0, atol=1e-4)
