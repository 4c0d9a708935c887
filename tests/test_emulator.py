"""The emulator runs sound kernels, and finds each kind of fault in unsound ones."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

from tests.emulator import Fault, run_on


@triton.jit
def multiply(a, b, product, DEPTH: tl.constexpr):
    rows, terms = tl.arange(0, 64), tl.arange(0, 32)
    sums = tl.zeros((64, 64), tl.float32)
    for start in range(0, DEPTH, 32):
        left = tl.load(a + rows[:, None] * DEPTH + (start + terms)[None, :])
        right = tl.load(b + (start + terms)[:, None] * 64 + rows[None, :])
        sums = tl.dot(left, right, sums)
    tl.store(product + rows[:, None] * 64 + rows[None, :], sums)


def check_product(dtype):
    """Small integers are exact in every dtype."""
    a, b = (torch.randint(-9, 9, shape).to(dtype) for shape in ((64, 160), (160, 64)))
    product = torch.empty(64, 64)
    multiply[(1,)](a, b, product, 160)
    assert torch.equal(product, a.float() @ b.float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_pipelined_product_on_tensor_cores(dtype):
    run_on([80, 90], check_product, dtype)


def check_product_without(instruction):
    from tests.emulator.driver import DRIVER

    check_product(torch.bfloat16)
    (launcher,) = DRIVER.launches
    intact = launcher.ptx
    assert instruction in intact
    launcher.ptx = "\n".join(line for line in intact.splitlines() if instruction not in line)
    try:
        check_product(torch.bfloat16)
    finally:
        launcher.ptx = intact


@pytest.mark.parametrize("capability", [80, 90])
def test_a_product_fails_without_its_barriers_or_its_waits(capability):
    with pytest.raises(Fault, match="a race in shared memory"):
        run_on([capability], check_product_without, "bar.sync")
    with pytest.raises(AssertionError):
        run_on([capability], check_product_without, "cp.async.wait_group")


@triton.jit
def reverse(values, scratch, shift, HAS_BARRIER: tl.constexpr):
    index = tl.arange(0, 128)
    tl.store(scratch + index, tl.load(values + index + shift))
    if HAS_BARRIER:
        tl.debug_barrier()
    tl.store(values + index, tl.load(scratch + 127 - index))


def run_reverse(programs=1, shift=0, has_barrier=True):
    values = torch.arange(256.0)[:128]
    reverse[(programs,)](values, torch.empty(128), shift, has_barrier)
    return values.tolist()


def test_warps_exchange_values_across_a_barrier():
    assert run_on([90], run_reverse) == [list(range(127, -1, -1))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 0, False), "a race in global memory: read after write"),
        ((2, 0, True), "a race in global memory"),
        ((1, 16, True), "an access out of bounds in global memory"),
        ((1, -16, True), "an access out of bounds in global memory"),
    ],
    ids=["no barrier", "two programs", "past the end", "before the start"],
)
def test_faults(arguments, message):
    with pytest.raises(Fault, match=f"reverse on sm_90: {message}"):
        run_on([90], run_reverse, *arguments)


@triton.jit
def relay(values, turn, ORDER: tl.constexpr):
    """Each program doubles what the one before it left."""
    index = tl.arange(0, 128)
    while tl.atomic_add(turn, 0, sem="acquire") < tl.program_id(0):
        pass
    tl.store(values + index, 2 * tl.load(values + index))
    tl.debug_barrier()
    tl.atomic_add(turn, 1, sem=ORDER)


def run_relay(order):
    values = torch.ones(128)
    relay[(3,)](values, torch.zeros(1, dtype=torch.int32), order)
    return values.unique().tolist()


def test_only_a_release_and_an_acquire_order_programs():
    assert run_on([90], run_relay, "release") == [[8]]
    with pytest.raises(Fault, match="a race in global memory"):
        run_on([90], run_relay, "relaxed")


def run_ptx(body):
    from tests.emulator import memory, ptx, scheduler

    code = ptx.parse(f".entry kernel()\n{{\n{body}\nret;\n}}")
    scheduler.run_launch(code, (1, 1, 1), 2, 64, [], memory.Memory("global", [(0, 0)]))


def test_a_barrier_that_one_warp_skips_is_a_hang():
    with pytest.raises(Fault, match="a hang"):
        run_ptx("setp.lt.u32 %p, %tid.x, 32; @%p bra $end; bar.sync 0; $end:")


def test_a_misaligned_access():
    with pytest.raises(Fault, match="misaligned"):
        run_ptx("ld.shared.v2.b32 {%r1, %r2}, [global_smem+4];")
