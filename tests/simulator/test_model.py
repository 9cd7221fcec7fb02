"""What the library's kernels do not show of the model, on kernels of a few lines."""

import ctypes

import direct
import pytest
import simulator
import torch

HEADERS = "".join(f'#include "kernels/ptx/{name}.cuh"\n' for name in ("control", "memory", "tma"))
SEEDS = range(8)


def compiled(body, threads=32, ctas_per_sm=1):
    start = f'extern "C" __global__ __launch_bounds__({threads}, {ctas_per_sm}) void test(int* data)'
    return direct.compile_cuda(f"{HEADERS}using namespace gemmsmith;\n{start} {{\n{body}}}")


def run(body, *, ctas=1, threads=32, ctas_per_sm=1, seed=0, checks_races=True, **shape):
    """The kernel gets 256 integers as `data`, which start as 0 and are returned."""
    ptx = compiled(body, threads, ctas_per_sm)
    data = torch.zeros(256, dtype=torch.int32)
    with simulator.gpu(seed=seed, checks_races=checks_races):
        direct.launch(ptx, "test", [data], grid=(ctas, 1, 1), threads=threads, **shape)
    return data.tolist()


def test_the_seed_decides_the_order_of_the_warps():
    body = "if (threadIdx.x % 32 == 0) data[1 + atomicAdd(data, 1)] = threadIdx.x / 32;"
    orders = [tuple(run(body, threads=256, seed=seed)[1:9]) for seed in [*SEEDS, 0]]
    assert all(sorted(order) == list(range(8)) for order in orders)
    assert len(set(orders)) == len(SEEDS)
    assert orders[0] == orders[-1]


def test_fresh_shared_memory_is_poisoned():
    assert run("extern __shared__ int shared[]; data[0] = shared[3];", shared_bytes=16)[0] == -1


COPY = """
    __shared__ __align__(16) int shared[4];
    __shared__ u64 word;
    const ptx::Barrier full{shared_address(&word)};
    if (threadIdx.x > 0) return;
    full.init(1);
    full.arrive_expecting(16);
    ptx::load_bytes(shared_address(shared), data + 4, 16, full, CachePolicy::kNormal);
"""


def test_a_copy_lands_only_when_it_is_waited_for():
    body = f"""{COPY}
        for (int i = 0; i < 20000; ++i) ptx::nanoseconds();  // longer than any turn of a warp
        data[0] = *(volatile int*)shared;
        full.wait(0);
        data[1] = shared[0];"""
    results = [run(body, seed=seed, checks_races=False)[:2] for seed in range(4)]
    assert results == [[-1, 0], [-1, 0], [-1, 0], [0, 0]]  # the last seed is one that ends work early
    with pytest.raises(RuntimeError, match="missing wait"):
        run(body)


def test_a_cta_may_not_exit_before_its_copy_lands():
    with pytest.raises(RuntimeError, match="has exited"):
        run(COPY)


def message(send, receive):
    """The last CTA writes a word and then a flag, which the others spin on."""
    return f"""
        if (blockIdx.x == gridDim.x - 1) {{
            if (threadIdx.x == 32) data[1] = 7;
            __syncthreads();
            if (threadIdx.x == 0) {{ {send} }}
        }} else {{
            if (threadIdx.x == 0) {{ int seen = 0; {receive} }}
            __syncthreads();
            if (threadIdx.x == 32) data[2 + blockIdx.x] = data[1];
        }}"""


def store(kind):
    return f'asm volatile("{kind}.s32 [%0], 1;" :: "l"(data) : "memory");'


def spin(kind):
    return f'while (!seen) asm volatile("ld.{kind}.s32 %0, [%1];" : "=r"(seen) : "l"(data) : "memory");'


RELEASE, ACQUIRE = store("st.release.gpu"), spin("acquire.gpu")


@pytest.mark.parametrize(
    ("send", "receive"),
    [
        (RELEASE, ACQUIRE),
        (store("red.release.gpu.add"), spin("relaxed.gpu") + "ptx::fence_acquire();"),
        ("__threadfence(); atomicExch(data, 1);", "while (!*(volatile int*)data) __nanosleep(9); __threadfence();"),
    ],
)
def test_a_flag_orders_two_ctas(send, receive):
    for seed in SEEDS:
        assert run(message(send, receive), ctas=4, threads=64, seed=seed)[2:5] == [7] * 3


@pytest.mark.parametrize(
    ("send", "receive"),
    [
        (store("st.relaxed.gpu"), ACQUIRE),
        (RELEASE, spin("relaxed.gpu")),
        (store("st.release.cta"), ACQUIRE),
        (RELEASE, spin("volatile") + "__threadfence_block();"),
    ],
)
def test_a_weaker_flag_is_a_race(send, receive):
    with pytest.raises(RuntimeError, match=r"race: .* global memory"):
        run(message(send, receive), ctas=4, threads=64)


def test_only_so_many_ctas_are_resident():
    body = message(RELEASE, ACQUIRE)
    most = 2 * simulator.SMS
    assert run(body, ctas=most, threads=64, ctas_per_sm=2)[most] == 7
    with pytest.raises(RuntimeError, match=r"deadlock.* 1 CTAs cannot start"):
        run(body, ctas=most + 1, threads=64, ctas_per_sm=2)
    with pytest.raises(RuntimeError, match="cannot start"):
        run(body, ctas=most, threads=64, ctas_per_sm=2, shared_bytes=120_000)


def test_the_other_ctas_start_as_those_exit():
    assert run("atomicAdd(data, 1);", ctas=100)[0] == 3200


def test_a_spinning_lane_does_not_starve_its_warp():
    body = """
        while (atomicCAS(data, 0, 1) != 0) {}
        __threadfence();
        data[1] = *(volatile int*)&data[1] + 1;
        __threadfence();
        atomicExch(data, 0);"""
    assert run(body, ctas=2, threads=64)[:2] == [0, 128]


def test_tma_needs_a_proxy_fence_after_a_write_to_global_memory():
    def body(fence):
        return f'data[4] = 5; asm volatile("{fence};" ::: "memory");{COPY} full.wait(0); *data = *shared;'

    assert run(body("fence.proxy.async.global"))[0] == 5
    with pytest.raises(RuntimeError, match=r"missing fence\.proxy\.async: .* global memory"):
        run(body("fence.proxy.async.shared::cta"))


def test_a_dependent_kernel_must_wait_before_it_reads_what_the_last_wrote():
    data = torch.zeros(256, dtype=torch.int32)
    early = compiled("const int seen = data[1]; ptx::pdl_wait(); data[2] = seen;")
    with simulator.gpu(), simulator.in_device_memory([data]):
        direct.launch(compiled("data[0] = 1;"), "test", [data.data_ptr()])
        direct.launch(early, "test", [data.data_ptr()], dependent=True)
        direct.launch(compiled("data[1] = 1;"), "test", [data.data_ptr()])
        with pytest.raises(RuntimeError, match=r"read before griddepcontrol\.wait"):
            direct.launch(early, "test", [data.data_ptr()], dependent=True)


def test_named_barriers_count_their_threads():
    body = """
        if (threadIdx.x < 32) { data[threadIdx.x] = 3; asm volatile("bar.arrive 5, 64;" ::: "memory"); }
        else if (threadIdx.x < 64) { asm volatile("bar.sync 5, COUNT;" ::: "memory"); data[threadIdx.x] = data[9]; }
        data[128 + threadIdx.x] = __syncthreads_count(threadIdx.x % 3 == 0);"""
    for seed in SEEDS:
        result = run(body.replace("COUNT", "64"), threads=96, seed=seed)
        assert (result[:64], result[128:224]) == ([3] * 64, [32] * 96)
    with pytest.raises(RuntimeError, match="another count"):
        run(body.replace("COUNT", "96"), threads=96)


def test_a_cta_reads_its_peer_only_while_that_lives():
    body = """
        __shared__ float value;
        value = blockIdx.x + 5;
        ptx::publish_to_cluster();
        data[blockIdx.x] = ptx::load_from_cta(ptx::address_in_cta(shared_address(&value), blockIdx.x ^ 1));"""
    assert run(body + "ptx::publish_to_cluster();", ctas=2, cluster=2)[:2] == [6, 5]
    with pytest.raises(RuntimeError, match="has exited"):
        [run(body, ctas=2, cluster=2, seed=seed) for seed in SEEDS]


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("data[225 + threadIdx.x] = 1;", "out of bounds: 4 bytes of global memory at offset 1024"),
        ("__shared__ int shared[31]; shared[threadIdx.x] = 1; __syncwarp(); *data = shared[*data];", "out of bounds"),
        ("*(long long*)(data + 1) = 1;", "misaligned"),
        ('asm volatile("pmevent 1;");', "unknown instruction"),
        ("ptx::trap();", "trap"),
    ],
)
def test_a_fault_names_its_line(body, report):
    with pytest.raises(RuntimeError, match=rf"(?s){report}.*at test\.cu:6"):
        run(body)


def test_a_memset_stays_inside_its_tensor():
    data = torch.zeros(8, dtype=torch.int32)
    address, size = ctypes.c_void_p(data.data_ptr()), ctypes.c_size_t
    with simulator.gpu(), simulator.in_device_memory([data[:4]]):
        direct.call("cuMemsetD32Async", address, 70000, size(4), None)
        direct.call("cuMemsetD8Async", address, 1, size(4), None)
        with pytest.raises(RuntimeError, match="out of bounds"):
            direct.call("cuMemsetD8Async", address, 1, size(17), None)
    assert data.tolist() == [0x01010101, 70000, 70000, 70000, 0, 0, 0, 0]
