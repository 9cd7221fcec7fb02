"""One of two ranks that train the same small model."""

import itertools

import torch
import torch.distributed as dist


def take_a_rank(folder):
    for rank in itertools.count():
        try:
            (folder / f"rank{rank}").mkdir()
        except FileExistsError:
            continue
        return rank


def train_on_a_rank(folder):
    """Each wrapper's gradients, as lists, and those of one process that averages both batches."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from gemmsmith import nn

    def new_model():
        torch.manual_seed(0)
        return torch.nn.Sequential(nn.Linear(130, 9), nn.Linear(9, 6).freeze(), nn.Linear(6, 4))

    def gradients(model, inputs):
        for x in inputs:
            (model(x).square().mean() / len(inputs)).backward()
        found = [parameter.grad for parameter in model.parameters()]
        return [(grad.full_tensor() if hasattr(grad, "full_tensor") else grad).flatten().tolist() for grad in found]

    rank = take_a_rank(folder)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    batches = torch.randn(2, 5, 130, generator=torch.Generator().manual_seed(1))
    outcomes = {"alone": gradients(new_model(), batches)}
    outcomes["ddp"] = gradients(
        torch.nn.parallel.DistributedDataParallel(new_model(), broadcast_buffers=False), batches[rank, None]
    )
    sharded, mesh = new_model(), init_device_mesh("cpu", (2,))
    for module in (*sharded, sharded):
        fully_shard(module, mesh=mesh)
        module.set_force_sum_reduction_for_comms(True)  # in PyTorch 2.8, gloo adds up where it is asked to average
    outcomes["fsdp"] = gradients(sharded, batches[rank, None])
    try:
        sharded.load_state_dict({f"0.{key}": value for key, value in new_model()[0].freeze().state_dict().items()})
    except RuntimeError as error:
        outcomes["refusal"] = str(error)
    try:
        dist.broadcast(new_model()[1].weight, 0)
    except RuntimeError as error:
        outcomes["broadcast"] = str(error)
    outcomes |= train_in_tensor_parallel(mesh)
    dist.destroy_process_group()
    return outcomes


def train_in_tensor_parallel(mesh):
    """The relative errors of a sharded model's result and gradients, against those of the whole one."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    from gemmsmith import nn

    def new_model():
        torch.manual_seed(0)
        return torch.nn.Sequential(nn.Linear(130, 256), torch.nn.Tanh(), nn.Linear(256, 6))

    def step(model):
        x = torch.randn(2, 5, 130, requires_grad=True)
        result = model(x)
        result.square().sum().backward()
        found = [result, x.grad, *(parameter.grad for parameter in model.parameters())]
        return [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in found]

    whole = step(new_model())
    sharded = step(parallelize_module(new_model(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}))
    refusals = []
    for style in (ColwiseParallel(), RowwiseParallel()):
        try:
            parallelize_module(nn.Linear(256, 256).freeze(), mesh, style)
        except RuntimeError as error:
            refusals.append(str(error))
    errors = [((ours - exact).norm() / exact.norm()).item() for ours, exact in zip(sharded, whole, strict=True)]
    return {"tensor parallel": errors, "frozen refusals": refusals}
