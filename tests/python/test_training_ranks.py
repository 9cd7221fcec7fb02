"""Training on two gloo ranks, against one process. Each `on_a_rank` function runs on both."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as distributed
from torch.nn import Parameter

import gemmsmith
from gemmsmith import nn
from gemmsmith._ffi import native
from gemmsmith._ops.moe_training import trainable_moe
from support.data import B_BLOCK, BF16
from support.moe_training import FP8_ERROR, assert_near, loss_of, random_layer, result_and_gradients
from support.ranks import Ranks
from support.training import WIDTH, SmallModel, tokens


@pytest.fixture(scope="module")
def pair():
    with contextlib.closing(Ranks(2)) as ranks:
        yield ranks


@functools.cache
def mesh():
    return distributed.device_mesh.init_device_mesh("cpu", (2,))


def whole(tensors):
    return [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone() for tensor in tensors]


def fully_sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh(), **options)
        module.set_force_sum_reduction_for_comms(True)  # in PyTorch 2.8, gloo adds up where it is asked to average
    return model


def trained(model, seeds):
    """The parameters after two steps, each on the mean loss of the batches with these seeds."""
    optimizer = torch.optim.SGD(model.parameters(), 2**-4)
    for _ in range(2):
        optimizer.zero_grad()
        for seed in seeds:
            (loss_of(model(tokens(seed=seed))) / len(seeds)).backward()
        optimizer.step()
    return whole(parameter.detach() for parameter in model.parameters())


def data_parallel_on_a_rank(engine, is_cached):
    def new_model():
        model = SmallModel()
        if not is_cached:
            model.down.freeze()
        return model

    model = nn.cache_quantized_weights(new_model()) if is_cached else new_model()
    is_ddp = engine == "ddp"
    model = (
        torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False) if is_ddp else fully_sharded(model)
    )
    assert_near(trained(model, [distributed.get_rank()]), trained(new_model(), [0, 1]), 1e-6)


@pytest.mark.process
@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_data_parallelism(pair, engine, is_cached):
    pair.run(data_parallel_on_a_rank, engine, is_cached)


def gathering_on_a_rank():
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = nn.cache_quantized_weights(SmallModel("meta"))
    model = fully_sharded(model, mp_policy=MixedPrecisionPolicy(BF16, torch.float32)).to_empty(device="cpu")
    with torch.no_grad():
        for ours, source in zip(model.parameters(), SmallModel().parameters(), strict=True):
            ours.to_local().copy_(source.chunk(2)[distributed.get_rank()])

    loss_of(model(tokens())).backward()  # in which FSDP pads the uneven shard
    model.zero_grad()
    gathered = {}
    for layer in model.children():
        layer.register_forward_hook(
            lambda layer, *_: gathered.update(layer.named_parameters(str(len(gathered)))), prepend=True
        )
    with mock.patch.object(native, "quantize", wraps=native.quantize) as quantize:
        result = model(tokens())
        loss_of(result).backward()
    got = [result, *whole(each.grad for each in model.parameters())]
    # Only the unevenly split weight is gathered as values, and quantised in each pass.
    assert [call.args[1].numel() for call in quantize.call_args_list if call.args[6:8] == B_BLOCK] == [5 * 256] * 2
    in_fp8 = [name for name, weight in gathered.items() if getattr(weight, "_parts", None) == ("_data", "_scales")]
    assert in_fp8 == ["0.weight", "2.gate_up_proj", "2.down_proj"]
    assert all(gathered[name]._data.untyped_storage().nbytes() == 0 for name in in_fp8)

    alone = SmallModel()
    alone.down.to(BF16)
    wanted = result_and_gradients(alone, [tokens().to(BF16)], alone.parameters())
    assert_near(got, [wanted[0], *wanted[2:]], FP8_ERROR)


@pytest.mark.process
def test_fsdp_gathers_in_fp8_from_the_meta_device_and_in_mixed_precision(pair):
    pair.run(gathering_on_a_rank)


def plain_layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 256), torch.nn.Tanh(), torch.nn.Linear(256, 6))


def parallelized(model):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(model, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def tensor_parallel_on_a_rank(order):
    convert = functools.partial(nn.convert, trainable=True)
    model = plain_layers()
    for step in order.split():
        model = {"convert": convert, "shard": parallelized, "cache": nn.cache_quantized_weights}[step](model)
    assert [(type(layer), layer.weight.to_local().numel()) for layer in model[::2]] == [
        (nn.Linear, 128 * n) for n in (WIDTH, 6)
    ]
    alone = convert(plain_layers())
    got, wanted = (result_and_gradients(each, [tokens()], each.parameters()) for each in (model, alone))
    assert_near(whole(got), wanted, 1e-5)
    assert_near(trained(model, [0]), trained(alone, [0]), 1e-5)


@pytest.mark.process
@pytest.mark.parametrize("order", ["convert shard", "shard convert", "shard convert cache"])
def test_tensor_parallelism(pair, order):
    pair.run(tensor_parallel_on_a_rank, order)


def refusals_on_a_rank():
    frozen = nn.Linear(WIDTH, 256).freeze()
    sharded = fully_sharded(SmallModel())
    with pytest.raises(RuntimeError, match=r"up.weight is sharded"):
        sharded.load_state_dict({f"up.{key}": value for key, value in frozen.state_dict().items()})
    with pytest.raises(RuntimeError, match="Call fully_shard afterwards"):
        nn.cache_quantized_weights(sharded)
    with pytest.raises(RuntimeError, match=r"each tensor of its \.pair"):
        distributed.broadcast(frozen.weight, 0)
    with pytest.raises(RuntimeError, match="shard it before this call"):
        parallelized(nn.cache_quantized_weights(nn.convert(plain_layers(), trainable=True)))
    with pytest.raises(RuntimeError, match=r"^nn.Linear: weight is frozen"):
        parallelized(nn.convert(plain_layers()))
    # In PyTorch 2.11, gloo refuses FP8 first.
    with pytest.raises(RuntimeError, match=r"^nn.Linear: weight is frozen|^Invalid scalar type"):
        parallelized(nn.convert(plain_layers(), skip=["0"]))
    with pytest.warns(UserWarning, match="a frozen layer cannot be: pass trainable=True"):
        nn.convert(parallelized(plain_layers()))


@pytest.mark.process
def test_what_cannot_be_sharded_is_refused(pair):
    pair.run(refusals_on_a_rank)


def spread_against_whole(kind, counts, group, device="cpu", capacity=None, wrap=lambda function: function):
    """Rank r has `counts[r]` of the tokens, and its share of the experts."""
    x, *weights, topk_idx, topk_weights = random_layer(device, sum(counts), experts=4)
    rank, options = group.rank(), {"group": group, "max_tokens_per_rank": capacity}

    def own(x, w_gate_up, w_down, *routing):
        of_tokens = [tensor.split(counts)[rank] for tensor in (x, *routing)]
        return [of_tokens[0], *(weight.chunk(len(counts))[rank] for weight in (w_gate_up, w_down)), *of_tokens[1:]]

    arguments = own(x, *weights, topk_idx, topk_weights)
    if kind == "bf16":
        got = result_and_gradients(wrap(lambda *given: gemmsmith.moe(*given, **options)), arguments)
    else:
        experts = nn.Experts(*(Parameter(weight.clone()) for weight in arguments[1:3]))
        experts = experts.freeze() if kind == "frozen" else nn.cache_quantized_weights(experts)
        layer = wrap(lambda *given: experts(*given, **options))
        got = result_and_gradients(layer, [arguments[0], *arguments[3:]], experts.parameters())
        got = [*got[:2], *got[3:], got[2]]
    alone = gemmsmith.moe if kind == "bf16" else trainable_moe
    y, *gradients = result_and_gradients(alone, [x, *weights, topk_idx, topk_weights])
    wanted = [y.split(counts)[rank], *own(*gradients)]
    assert_near(got, wanted[:2] + wanted[4:] if kind == "frozen" else wanted, 0.01)  # sums travel in BF16


def experts_on_a_rank(kind, counts, capacity):
    spread_against_whole(kind, counts, distributed.group.WORLD, capacity=capacity)


each_kind = pytest.mark.parametrize("kind", ["bf16", "frozen", "trainable"])


@pytest.mark.process
@each_kind
@pytest.mark.parametrize("capacity", [None, 12])
@pytest.mark.parametrize("counts", [[9, 12], [0, 5]], ids=str)
def test_gradients_through_a_group(pair, kind, counts, capacity):
    pair.run(experts_on_a_rank, kind, counts, capacity)


@each_kind
@pytest.mark.parametrize("capacity", [None, 12])
def test_compiled_gradients_through_a_group_of_one(device, lone_group, kind, capacity):
    wrap = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    spread_against_whole(kind, [9], lone_group, device, capacity, wrap)
    torch.compiler.reset()


def test_fsdp_on_a_mesh_of_one(device, lone_group):
    from torch.distributed.fsdp import fully_shard

    model, alone = nn.cache_quantized_weights(SmallModel(device)), SmallModel(device)
    for module in (*model.children(), model):
        fully_shard(module, mesh=distributed.device_mesh.DeviceMesh.from_group(lone_group, device.type))
    for each in (model, alone):
        optimizer = torch.optim.AdamW(each.parameters(), 0.01)
        for _ in range(2):
            loss_of(each(tokens(device))).backward()
            optimizer.step()
    assert_near(whole(model.parameters()), list(alone.parameters()), 1e-3)


def bad_tokens_on_a_rank():
    x, *others = random_layer("cpu")
    x = x.float() if distributed.get_rank() == 1 else x
    with pytest.raises(RuntimeError, match="x has dtype" if distributed.get_rank() == 1 else "rank 1 of the group"):
        gemmsmith.moe(x.requires_grad_(), *others, group=distributed.group.WORLD)
    experts_on_a_rank("bf16", [2, 3], None)


@pytest.mark.process
def test_a_rank_that_trains_on_bad_tokens_leaves_the_group_usable(pair):
    pair.run(bad_tokens_on_a_rank)
