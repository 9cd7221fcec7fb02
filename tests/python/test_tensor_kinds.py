"""Every function reads and writes a tensor as PyTorch would, whatever kind of tensor it is."""

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import gemmsmith
from support.samples import K, M, N, Samples


def negated(tensor):
    if not tensor.is_floating_point():
        return tensor
    return torch._neg_view(torch.empty_like(tensor).copy_(-tensor.float()))


def at_offset(tensor, offset):
    """A copy with the same strides, so many bytes into a storage that starts there."""
    source = tensor.untyped_storage()
    memory = torch.empty(offset + source.nbytes(), dtype=torch.uint8, device=tensor.device)
    storage = memory.untyped_storage()[offset:].copy_(source)
    result = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    result.keeps_alive = memory
    return result


def misaligned(tensor):
    return at_offset(tensor, 1) if tensor.itemsize > 1 else tensor


class ServerParameter(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


KINDS = {
    "negated": negated,
    "misaligned": misaligned,
    "collective": AsyncCollectiveTensor,
    "subclass": lambda tensor: ServerParameter(tensor, requires_grad=False),
}


def values_of(tensor):
    if isinstance(tensor, AsyncCollectiveTensor):
        return tensor.wait().double()
    if tensor.is_neg():  # which PyTorch cannot resolve in FP8
        return -torch._neg_view(tensor).double()
    if tensor.data_ptr() % tensor.itemsize:  # which a GPU cannot read
        tensor = at_offset(tensor, 0)
    return tensor.double()


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_same(got, wanted, name):
    for one, other in zip(tensors_in(got), tensors_in(wanted), strict=True):
        assert torch.equal(values_of(one), values_of(other)), name


def with_each_tensor(call, change):
    """Copies of the call, each with one tensor changed."""
    leaves, form = tree_flatten(call)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            copies = tree_map_only(torch.Tensor, lambda tensor: at_offset(tensor, 0), leaves)
            copies[place] = change(copies[place])
            yield tree_unflatten(copies, form)


def run(call):
    name, arguments, keywords = call
    return getattr(gemmsmith, name)(*arguments, **keywords), call


@pytest.mark.parametrize("kind", KINDS)
def test_each_argument_may_be_of_this_kind(device, kind):
    for call, plain in zip(Samples(device), Samples(device), strict=True):
        wanted = run(plain)
        for changed in with_each_tensor(call, KINDS[kind]):
            assert_same(run(changed), wanted, call[0])


@pytest.mark.parametrize("offset", [0, 4096])
def test_a_tensor_whose_storage_was_freed_is_refused(device, offset):
    def freed(tensor):
        view = tensor.new_empty(offset + tensor.numel())[offset:].view(tensor.shape)
        view.untyped_storage().resize_(0)
        return view

    for call in Samples(device):
        for changed in with_each_tensor(call, freed):
            with pytest.raises(RuntimeError, match=r"^\w+: .* but no memory"):
                run(changed)


def test_views_of_a_collective_result_and_of_a_complex_tensor(device):
    make = Samples(device)
    x, weight = make.plain(2, M, K, dtype=torch.float32), make.blocks(N, K)
    assert torch.equal(gemmsmith.linear(AsyncCollectiveTensor(x)[:, -1], weight), gemmsmith.linear(x[:, -1], weight))
    assert torch.equal(gemmsmith.linear(torch.complex(x, x).conj().imag, weight), gemmsmith.linear(-x, weight))


def test_a_zero_tensor_is_read_as_zeros_and_never_written(device):
    make = Samples(device)
    zeros = torch._efficientzerotensor((M, K), dtype=torch.bfloat16, device=device)
    bias = make.plain(N)
    assert torch.equal(gemmsmith.linear(zeros[1:], make.blocks(N, K), bias), bias.expand(M - 1, N))
    with pytest.raises(RuntimeError, match="bf16_gemm_nt: d is one of autograd's zero tensors"):
        gemmsmith.bf16_gemm_nt(make.plain(M, K), make.plain(K, K), zeros)


@pytest.mark.parametrize("change", [lambda tensor: tensor, negated, AsyncCollectiveTensor])
def test_a_call_bumps_the_version_of_just_what_it_writes(device, change):
    for call in Samples(device):
        call = tree_map_only(torch.Tensor, lambda tensor: change(tensor.clone()), call)
        before = [(values_of(tensor), tensor._version) for tensor in tensors_in(call)]
        run(call)
        for tensor, (values, version) in zip(tensors_in(call), before, strict=True):
            assert (tensor._version > version) == (not torch.equal(values_of(tensor), values)), call[0]


def test_an_inference_tensor_can_be_written_outside_inference_mode(device):
    make = Samples(device)
    a, b = make.plain(M, K).requires_grad_(), make.plain(N, K)
    with torch.inference_mode():
        d = make.plain(M, N, dtype=torch.float32)
    gemmsmith.bf16_gemm_nt(a, b, d)
    assert torch.equal(d, a.float() @ b.float().T)


@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}], ids=str)
def test_make_fx_records_every_function(device, options):
    for call, other, plain in zip(Samples(device), Samples(device, 1), Samples(device, 1), strict=True):
        leaves, form = tree_flatten(call)

        def function(*tensors, leaves=leaves, form=form):
            given = iter(tensors)
            return run(tree_unflatten([next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves], form))[0]

        graph = make_fx(function, **options)(*tensors_in(call))
        assert_same((graph(*tensors_in(other)), other), run(plain), call[0])


def test_fake_tensors_give_fake_results(device):
    make, mode = Samples(device), FakeTensorMode()
    x, weight = tree_map_only(torch.Tensor, mode.from_tensor, (make.plain(M, K), make.blocks(N, K)))
    result = gemmsmith.linear(x[1:], weight)
    assert (type(result), result.shape) == (type(x), (M - 1, N))


def test_jit_trace_is_refused(monkeypatch):
    """Newer releases of PyTorch have no torch.jit.trace, so this only sets the flag that it would."""
    make = Samples("cpu")
    x, weight = make.plain(M, K), make.blocks(N, K)
    monkeypatch.setattr("gemmsmith._torch.eager.is_jit_tracing", lambda: True)
    with pytest.raises(RuntimeError, match=r"linear: torch\.jit\.trace cannot record"):
        gemmsmith.linear(x, weight)


def test_a_dtensor_is_refused():
    from torch import distributed
    from torch.distributed.tensor import DTensor

    make = Samples("cpu")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        x = DTensor.from_local(make.plain(M, K), distributed.init_device_mesh("cpu", (1,)))
        with pytest.raises(RuntimeError, match="linear: x is a DTensor"):
            gemmsmith.linear(x, make.blocks(N, K))
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_frozen_weight_is_its_data_in_a_pair_and_its_values_alone(device, compiled):
    make = Samples(device)
    pair = make.blocks(N, K)
    layer, x = gemmsmith.nn.Linear.from_pair(pair), make.plain(M, K)

    def products(x, weight, scales, alone, values):
        d = x.new_empty(M, N)
        gemmsmith.bf16_gemm_nt(x, values, d)
        return d, gemmsmith.linear(x, (weight, scales)), gemmsmith.linear(x, alone), gemmsmith.quantize(values)

    weight = layer.bfloat16().weight
    wanted = products(x, *pair, pair, gemmsmith.dequantize(pair, (128, 128)).bfloat16())
    function = torch.compile(products, backend="aot_eager", fullgraph=True) if compiled else products
    assert_same(function(x, weight, layer.weight_scale_inv, weight, weight), wanted, "products")


def test_numpy_arrays_beside_a_negated_view():
    make = Samples("cpu")
    b, d = make.plain(8, 16, dtype=torch.float32), np.empty((8, 16), np.float32)
    gemmsmith.batched_symm(np.eye(8, dtype=np.float32), negated(b), d)
    assert np.array_equal(d, b.numpy())


def test_workspace_that_does_not_fit_is_an_out_of_memory_error(device):
    """The broadcast input holds nothing, but its FP8 copy would take 256 TiB."""
    rows, k = 2**24, 2**24
    x = torch.zeros((), dtype=torch.bfloat16, device=device).expand(rows, k)
    weight = torch.zeros(1, k, dtype=torch.uint8, device=device).view(torch.float8_e4m3fn)
    with pytest.raises(torch.OutOfMemoryError, match=r"^linear: "):
        gemmsmith.linear(x, (weight, torch.ones(1, k // 128, device=device)))
