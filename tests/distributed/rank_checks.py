"""Run by every rank of one job, of any size. Rank 0 prints the name of each check that passed."""

import copy
import gc
import math
import os
import time
import weakref
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp, messages
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo", timeout=timedelta(seconds=100))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS, LAST = range(SIZE), SIZE - 1


def of(rank, dtype=torch.float32):
    return (torch.arange(6).view(2, 3) * (rank + 1) % 4).to(dtype)


def check_variables_are_torchruns():
    names = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    assert [int(os.environ[name]) for name in names] == [RANK, SIZE, SIZE]
    dist.all_gather_object(local_ranks := [None] * SIZE, int(os.environ["LOCAL_RANK"]))
    assert sorted(local_ranks) == [*RANKS]
    assert {"MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS"} <= os.environ.keys()
    assert dist.get_backend() == "gloo"


def check_reductions_agree_with_numpy():
    functions = {
        **{"SUM": np.add, "PRODUCT": np.multiply, "MIN": np.minimum, "MAX": np.maximum},
        **{"BAND": np.bitwise_and, "BOR": np.bitwise_or, "BXOR": np.bitwise_xor},
    }
    floats = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)
    for dtype in (torch.bool, torch.uint8, torch.int16, torch.int64, *floats):
        for name, function in functions.items():
            x = of(RANK, dtype)
            if (dtype in floats and name[0] == "B") or (dtype.is_complex and name[0] == "M"):
                with pytest.raises(ValueError, match=name):
                    dist.all_reduce(x, ReduceOp[name])
                continue
            dist.all_reduce(x, ReduceOp[name])
            everyone = np.array([(of(rank, dtype) + 0).tolist() for rank in RANKS]).real.astype(int)
            assert_close(
                x, torch.tensor(function.reduce(everyone)).to(dtype), msg=f"{name} {dtype}"
            )
    for op in (ReduceOp.MIN, ReduceOp.MAX):
        dist.all_reduce(x := torch.where(torch.arange(SIZE) == RANK, math.nan, 1.0), op)
        assert x.isnan().all()


def check_any_layout_is_written_in_place():
    whole = torch.zeros(3, 4)
    whole[:, ::2] = of(RANK).T
    dist.all_reduce(whole[:, ::2], ReduceOp.AVG)
    assert_close(whole[:, ::2], sum(map(of, RANKS)).T / SIZE)
    assert not whole[:, 1::2].any()
    for x in (torch.tensor(1.0, requires_grad=True), torch.ones(0, 2), torch.ones(3, 5)[1:2, 2]):
        dist.all_reduce(x)
        assert (x == SIZE).all()
    with torch.inference_mode():
        dist.broadcast(x := of(RANK).T, LAST)
    assert_close(x, of(LAST).T)


def check_rooted_collectives():
    dist.reduce(x := of(RANK), LAST)
    assert_close(x, sum(map(of, RANKS)) if RANK == LAST else of(RANK))
    parts = [torch.empty(2, 3) for _ in RANKS] if RANK == LAST else None
    dist.gather(of(RANK), parts, dst=LAST)
    assert_close(parts, [*map(of, RANKS)] if RANK == LAST else None)
    dist.scatter(x, parts, src=LAST)
    assert_close(x, of(RANK))


def check_gathers_and_scatters_among_all():
    parts = [torch.empty(rank) for rank in RANKS]
    dist.all_gather(parts, torch.full((RANK,), float(RANK)))
    assert [each.tolist() for each in parts] == [[rank] * rank for rank in RANKS]
    whole = of(RANK).repeat(SIZE, 1, 1)
    dist.all_gather_into_tensor(whole, whole[RANK])
    assert_close(whole, torch.stack([*map(of, RANKS)]))
    dist.reduce_scatter_tensor(x := torch.empty(2, 3), whole)
    assert_close(x, SIZE * of(RANK))
    dist.reduce_scatter(x := torch.empty(RANK), parts, ReduceOp.AVG)
    assert x.tolist() == [RANK] * RANK
    sent = torch.cat([torch.full((rank + 1, 2), 10 * RANK + rank) for rank in RANKS])
    received = sent.new_empty((RANK + 1) * SIZE, 2)
    dist.all_to_all_single(received, sent, [RANK + 1] * SIZE, [rank + 1 for rank in RANKS])
    assert received[:: RANK + 1, 1].tolist() == [10 * rank + RANK for rank in RANKS]


def check_objects():
    dist.all_gather_object(found := [None] * SIZE, {"rank": "é" * RANK})
    assert found == [{"rank": "é" * rank} for rank in RANKS]
    dist.broadcast_object_list(found := [RANK, of(RANK)], LAST)
    assert_close(found, [LAST, of(LAST)])
    dist.gather_object(RANK or None, found := [0] * SIZE if RANK == 0 else None)
    assert found == ([None, *RANKS[1:]] if RANK == 0 else None)
    dist.scatter_object_list(found := [None], [*map(str, RANKS)] if RANK == 0 else None)
    assert found == [str(RANK)]
    if RANK == 0:
        dist.send_object_list(["a", 1], LAST)
    elif RANK == LAST:
        found = [None, None]
        assert (dist.recv_object_list(found), found) == (0, ["a", 1])


def check_pairs_and_work():
    x, following, previous = torch.empty(3, 2).T, (RANK + 1) % SIZE, (RANK - 1) % SIZE
    ring = [dist.P2POp(dist.isend, of(RANK), following), dist.P2POp(dist.irecv, x, previous)]
    assert all(work.wait() for work in dist.batch_isend_irecv(ring))
    assert_close(x, of(previous))
    dist.isend(torch.ones(2), following, tag=3)
    with pytest.raises(dist.DistBackendError, match="8 bytes"):
        dist.recv(torch.empty(3), previous, tag=3)
    work = dist.all_reduce(x := torch.ones(100_000), async_op=True)
    deadline = time.monotonic() + 60
    while not (x == SIZE).all():  # It gets there without being waited for.
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert work.get_future().then(lambda done: done.value()[0].sum()).wait() == 100_000 * SIZE


def check_a_wait_can_time_out():
    if RANK == 0:
        work = dist.irecv(x := torch.zeros(1), LAST)
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(timedelta(milliseconds=20))
    dist.barrier()
    if RANK == LAST:
        dist.send(torch.ones(1), 0)
    assert RANK or (work.wait() and x.item() == 1)


def check_groups():
    others = dist.new_group([*RANKS[:0:-1]])
    dist.all_reduce(x := torch.tensor(RANK + 10), group=others)
    assert x == (sum(RANKS[1:]) + 10 * LAST if RANK else 10)
    assert (dist.get_rank(others), dist.get_world_size(others)) == (RANK - 1, LAST if RANK else -1)
    dist.broadcast(x := torch.tensor(RANK), LAST, others)
    assert x == (LAST if RANK else 0)
    dist.destroy_process_group(others)
    assert dist.get_process_group_ranks(dist.new_subgroups(1)[0]) == [RANK]
    dist.destroy_process_group()
    with pytest.raises(ValueError, match="init_process_group"):
        dist.barrier()
    with pytest.raises(ValueError, match="opweave run --nproc"):
        dist.init_process_group("gloo", world_size=SIZE + 1, rank=RANK)
    dist.init_process_group("mpi")


def check_bad_arguments_start_nothing():
    for call in (
        lambda: dist.init_process_group(),
        lambda: dist.new_group([0, 0]),
        lambda: dist.broadcast(of(0), SIZE),
        lambda: dist.all_reduce(of(0).to("meta")),
        lambda: dist.all_reduce(torch.ones(1).expand(2)),
        lambda: dist.all_gather([of(0)] * (SIZE + 1), of(0)),
        lambda: dist.all_gather_into_tensor(torch.empty(SIZE), of(0)),
        lambda: dist.all_gather_into_tensor(torch.empty(SIZE), torch.ones(1, dtype=torch.int32)),
        lambda: dist.all_to_all_single(of(0), of(0), [3, -1], [1, 1]),
        lambda: dist.send(of(0), RANK),
    ):
        with pytest.raises((ValueError, RuntimeError)):
            call()
    dist.barrier()


def check_differentiable_collectives():
    x = of(RANK).requires_grad_()
    sum(rank * part.sum() for rank, part in enumerate(dist.nn.all_gather(x))).backward()
    assert (x.grad == RANK * SIZE).all()
    (grad,) = torch.autograd.grad(dist.nn.broadcast(x, LAST).sum(), x)
    assert (grad == SIZE * (RANK == LAST)).all()


def network(seed, norm=nn.Identity):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), norm(8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 1))


def train(model, replicas, rank):
    torch.manual_seed(1)
    data = TensorDataset(torch.randn(12 * SIZE, 4), torch.randn(12 * SIZE, 1))
    sampler = DistributedSampler(data, replicas, rank)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for x, y in DataLoader(data, 4 * SIZE // sampler.num_replicas, sampler=sampler):
            optimizer.zero_grad(set_to_none=bool(epoch))
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()


def check_training_is_that_of_one_process():
    train(alone := network(0, nn.BatchNorm1d), 1, 0)
    for options in ({}, {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True}):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(network(RANK, nn.BatchNorm1d))
        train(DistributedDataParallel(model, **options), None, None)
        assert_close(model.state_dict(), alone.state_dict())


def check_compiled_training_is_too():
    train(alone := network(0), 1, 0)
    train(torch.compile(DistributedDataParallel(model := network(RANK))), None, None)
    assert_close(model.state_dict(), alone.state_dict())


def check_buckets_start_during_the_backward_pass():
    model, log = DistributedDataParallel(network(0), bucket_cap_mb=0), []

    def hook(state, bucket):
        log.append(bucket.index())
        return default_hooks.bf16_compress_hook(None, bucket)

    def watch(module, args, output):
        output.register_hook(lambda grad: log.append("first layer"))

    model.register_comm_hook(None, hook)
    model.module[0].register_forward_hook(watch)
    for _ in range(2):  # The second graph is built while the first is alive.
        model.zero_grad()
        (loss := model(torch.ones(1, 4)).sum() * RANK).backward()
    assert log == [0, 1, 2, 3, "first layer", 4, 5] * 2, (log, loss)
    assert model.module[-1].bias.grad.item() == pytest.approx(LAST / 2, rel=0.01)


class Choosy(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.rare, self.never = (nn.Parameter(torch.ones(2)) for _ in range(3))
        self.register_buffer("mark", torch.tensor(RANK))

    def forward(self, x, uses):
        for _ in range(uses):
            x = checkpoint(lambda x: x + self.shared, x, use_reentrant=True)
        return x.sum() + (self.rare.sum() if RANK == LAST else 0)


def check_unused_repeated_and_accumulated_gradients():
    model = DistributedDataParallel(Choosy(), bucket_cap_mb=0)
    x, inner = torch.ones(2, requires_grad=True), model.module
    inner.mark += RANK + 1
    with model.no_sync():
        model(x, RANK + 1).backward()
    assert (inner.shared.grad[0], inner.mark) == (RANK + 1, 1)
    model(x, RANK + 1).backward()
    assert_close(inner.shared.grad, torch.full((2,), SIZE + 1.0))
    assert_close(inner.rare.grad, torch.full((2,), 2 / SIZE))
    assert inner.never.grad is None
    del inner.rare, inner.never
    inner.rare, inner.shared.grad = torch.zeros(1), None
    twin = copy.deepcopy(model)
    twin(x, RANK + 1).backward()
    assert_close(twin.module.shared.grad, torch.full((2,), (SIZE + 1) / 2))
    assert inner.shared.grad is None


def check_every_dtype_and_layout_is_averaged():
    dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64)
    tensors = [*(of(0, dtype).T for dtype in dtypes), torch.ones(()), torch.ones(0, 2)]

    class Sum(nn.ParameterList):
        def forward(self):
            return sum(each.sum().real for each in self)

    for gives_views in (False, True):
        model = DistributedDataParallel(Sum(tensors), gradient_as_bucket_view=gives_views)
        (model() * RANK * SIZE).backward()
        for each in model.parameters():
            assert_close(each.grad, torch.full_like(each, sum(RANKS)), check_stride=True)


def check_buckets_are_freed_without_the_collector():
    model, buffers = DistributedDataParallel(network(0)), []

    def hook(state, bucket):
        buffers.append(weakref.ref(bucket.buffer()))
        return default_hooks.allreduce_hook(None, bucket)

    model.register_comm_hook(None, hook)
    gc.disable()
    model(torch.ones(1, 4)).sum().backward()
    assert [each() for each in buffers] == [None]
    gc.enable()


def check_compiled_code_sees_received_weights():
    compiled, x = torch.compile(model := network(RANK)), torch.ones(16, 4)
    with torch.no_grad():
        compiled(x)
        works = [dist.broadcast(each, LAST, async_op=True) for each in model.parameters()]
        assert all(work.wait() for work in works)
        assert_close(compiled(x), network(LAST)(x))


def check_long_messages_go_in_chunks():
    def values(rank, count=11):
        return torch.arange(float(count)) + 100 * rank

    everyone, total = [*map(values, RANKS)], sum(map(values, RANKS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(messages, "CHUNK_BYTES", 16)
        dist.broadcast(x := values(RANK), LAST)
        assert_close(x, values(LAST))
        dist.all_reduce(x := values(RANK), ReduceOp.AVG)
        assert_close(x, total / SIZE)
        dist.reduce(x := values(RANK), LAST)
        assert_close(x, total if RANK == LAST else values(RANK))
        dist.all_gather(found := [torch.empty(9 * r) for r in RANKS], values(RANK, 9 * RANK))
        assert_close(found, [values(r, 9 * r) for r in RANKS])
        found = [torch.empty(11) for _ in RANKS] if RANK == LAST else None
        dist.gather(values(RANK), found, LAST)
        assert_close(found, everyone if RANK == LAST else None)
        dist.scatter(x := torch.empty(11), found, LAST)
        assert_close(x, values(RANK))
        dist.reduce_scatter(x := torch.empty(9 * RANK), [values(RANK, 9 * r) for r in RANKS])
        assert_close(x, sum(values(r, 9 * RANK) for r in RANKS))
        found = [torch.empty(1 + 5 * r + RANK) for r in RANKS]
        dist.all_to_all(found, [values(RANK, 1 + 5 * RANK + r) for r in RANKS])
        assert_close(found, [values(r, 1 + 5 * r + RANK) for r in RANKS])
        work = dist.isend(values(RANK), (RANK + 1) % SIZE)
        dist.recv(x := torch.empty(11), (RANK - 1) % SIZE)
        assert work.wait() and x.equal(values((RANK - 1) % SIZE))


def check_every_rank_notices_sizes_that_disagree():
    def listed(count):
        return [torch.ones(count) for _ in RANKS]

    for usual, odd in ((2, 3), (2, 1), (2, 0), (0, 2)) if SIZE > 1 else ():
        count = odd if RANK == LAST else usual
        x, roots = torch.ones(count), listed(count) if RANK == 0 else None
        for function, *arguments in (
            (dist.all_to_all, [x, *listed(usual)[1:]], listed(usual)),
            (dist.all_to_all, listed(usual), [x, *listed(usual)[1:]]),
            (dist.broadcast, x, 0),
            (dist.all_reduce, x),
            (dist.reduce, x, 0),
            (dist.all_gather, listed(count), x),
            (dist.gather, x, roots),
            (dist.scatter, x, roots),
            (dist.reduce_scatter, x, listed(count)),
        ):
            with pytest.raises(dist.DistBackendError, match="agree"):
                function(*arguments)
            dist.all_reduce(ones := torch.ones(1))
            assert ones.item() == SIZE
    work = dist.isend(torch.ones(3), (RANK + 1) % SIZE, tag=4)
    with pytest.raises(dist.DistBackendError):
        dist.recv(torch.empty(2), (RANK - 1) % SIZE, tag=4)
    work.wait()


def check_started_collectives_outlast_their_group():
    group, tensors = dist.new_group(), [torch.full((2,), float(each)) for each in range(5)]
    works = [dist.all_reduce(each, group=group, async_op=True) for each in tensors]
    dist.destroy_process_group(group)
    assert all(work.wait() for work in reversed(works))
    assert [each[0].item() for each in tensors] == [each * SIZE for each in range(5)]


def check_tags_out_of_range_are_refused():
    for tag in (-1, 2**31):
        for function in (dist.isend, dist.irecv):
            with pytest.raises(ValueError, match="tags from 0 to"):
                function(torch.ones(1), 0, tag=tag)


def check_operations_have_their_type():
    assert isinstance(ReduceOp.SUM, ReduceOp.RedOpType)
    assert ReduceOp(ReduceOp.RedOpType.MAX).op == ReduceOp.MAX


def check_the_default_group_takes_the_others_with_it():
    other = dist.new_group()
    dist.destroy_process_group()
    dist.init_process_group("gloo", timeout=timedelta(seconds=100))
    with pytest.raises(ValueError, match="destroyed"):
        dist.barrier(other)


def check_modules_must_be_alike():
    with pytest.raises(RuntimeError, match=r"modules differ.* of weight"):
        DistributedDataParallel(nn.Linear(2, RANK + 1))


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        dist.barrier()
        if RANK == 0:
            print(name)
