"""What work costs on each family of devices.

`benchmarks/fit_costs.py` fits a `TileCosts` to the device at hand, and prints it for pasting here.
"""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Occupancy:
    """What limits the number of work-items that a compute unit holds at once."""

    unit_items: int
    unit_registers: int
    item_registers: int
    """The most that a tile may plan for one work-item."""
    unrolled_registers: int
    """The same for a tile that loads several steps ahead, where the estimate is less sure."""
    register_step: int
    """A work-item is given a multiple of this many registers."""
    fixed_registers: int
    """For addresses and counters."""
    chunk_registers: int
    """For each chunk of an operand that a step loads. A chunk is 16 bytes."""
    slice_registers: int = 0
    """What a work-item needs beyond those if it computes only a slice of each sum."""


@dataclass(frozen=True)
class TileCosts:
    """The coefficients of `templates.gpu.ranking.cycles`, which ranks a contraction's tiles."""

    # Instructions of one work-item
    product: float
    """To multiply one chunk by another."""
    matrix_product: float
    """The same, with a matrix instruction."""
    load: float
    window: float
    """To find an input's place under a convolution's window."""
    gather: float
    """For each further load of a chunk that is not one stretch of memory."""
    result: float
    """To finish and store a sum."""
    partial_result: float
    """To hand over one slice's part of a sum."""
    setup: float

    # Cycles for which a subgroup occupies the load and store unit
    global_access: float
    gather_access: float
    local_access: float
    line_access: float
    """For each line of the cache that a load touches, beyond its first."""
    matrix_input_access: float
    """For a tensor core's input, straight from global memory: it lies in eight lines."""
    matrix_weight_access: float

    # What a compute unit does in a cycle
    issued: float
    """Instructions, each of a whole subgroup."""
    bandwidth: float
    """Bytes."""

    # Cycles for which a work-group waits
    start_latency: float
    load_latency: float
    staged_latency: float
    """For a load that passes through local memory."""
    gather_latency: float
    join_latency: float
    """To add up the slices of a sum."""
    slice_latency: float
    """And for each of those slices."""
    dependent_latency: float
    """For each instruction that computes an input inside the kernel."""

    lone_group: float = 0.08
    """The share by which over 256 work-items on tensor cores are slower than two smaller groups."""
    uneven_stream: float = 0
    """The share by which a tile is slower if it has no stages, and a side is no power of two."""

    # Where warpgroups multiply: cycles of one, and what its copies into local memory take
    warpgroup_product: float = 2.5
    """For each eight rows of one instruction."""
    warpgroup_round: float = 155
    warpgroup_result: float = 10
    warpgroup_store: float = 28
    """For a row's results, if the operands are single bytes. Wider ones fill more of a line."""
    copy_bandwidth: float = 75
    copy_latency: float = 600

    # Shares by which a driver's code is slower, for sliced sums without tensor cores
    further_subgroup: float = 0
    """For each subgroup of a work-group beyond two."""
    many_sums: float = 0
    """If a work-item has over 32."""
    single_step: float = 0
    """If a round has only one."""


@dataclass(frozen=True)
class Costs:
    family: str
    unit_flops: float
    """Operations a second that one compute unit, or core, gives a model at batch 1."""
    launch_seconds: float = 0.0
    launch_cycles: int = 0
    """What merging two kernels into one saves, in the cycles of `tiles`."""
    occupancy: Occupancy | None = None
    tiles: TileCosts | None = None
    """None, like `occupancy`, where there are no work-groups."""


def processor_costs(vector_bytes: int) -> Costs:
    return Costs("processor", unit_flops=1.2e9 * vector_bytes)


_H100_TILES = TileCosts(
    product=4.5,
    matrix_product=6,
    load=2,
    window=7,
    gather=27,
    result=30,
    partial_result=3,
    setup=60,
    global_access=4,
    gather_access=7.5,
    local_access=2.5,
    line_access=0,
    matrix_input_access=6.5,
    matrix_weight_access=2.5,
    issued=4,
    bandwidth=60,
    start_latency=260,
    load_latency=425,
    staged_latency=690,
    gather_latency=10,
    join_latency=120,
    slice_latency=2,
    dependent_latency=8,
)

_DESKTOP_OCCUPANCY = Occupancy(
    unit_items=2048,
    unit_registers=1 << 16,
    item_registers=240,
    unrolled_registers=168,
    register_step=1,
    fixed_registers=20,
    chunk_registers=4,
)

DESKTOP = Costs(
    "desktop",
    unit_flops=60e9,
    launch_seconds=12e-6,
    launch_cycles=12000,
    occupancy=_DESKTOP_OCCUPANCY,
    tiles=_H100_TILES,
)
"""GPUs whose local memory is on the chip. The tiles' costs are fitted to timings on an H100."""

INTEL = replace(
    DESKTOP, occupancy=replace(_DESKTOP_OCCUPANCY, item_registers=112, unrolled_registers=112)
)
"""A work-item has at most 128 registers there, which is half of what it has on NVIDIA and AMD."""


def launched_together(costs: Costs) -> Costs:
    """For a desktop GPU whose whole run is one CUDA graph or Vulkan command buffer."""
    return replace(costs, launch_seconds=4e-6, launch_cycles=3500)


def for_nvidia_opencl(costs: Costs) -> Costs:
    """On an H100, that compiler's code for some tiles takes twice as long as for an even one."""
    assert costs.tiles is not None
    return replace(costs, tiles=replace(costs.tiles, uneven_stream=0.5))


def for_vulkan(costs: Costs) -> Costs:
    """For a desktop GPU. On an H200, Vulkan's compiler does best with small work-groups."""
    assert costs.tiles is not None
    tiles = replace(costs.tiles, further_subgroup=0.1, many_sums=0.15, single_step=0.05)
    return replace(launched_together(costs), tiles=tiles)


_MALI_TILES = TileCosts(
    # Instructions are counted in Mesa's listings for a Mali-G610.
    product=4,
    matrix_product=4,
    load=3.5,
    window=14,
    gather=5,
    result=12,
    partial_result=5,
    setup=70,
    # In a cycle, a core runs four subgroups' instructions, reads one line of its cache, and takes
    # 64 bytes into it. Those overlap well, so the costs of memory are halved.
    global_access=0.5,
    gather_access=1,
    local_access=1,
    line_access=0.5,
    matrix_input_access=0.5,
    matrix_weight_access=0.5,
    issued=4,
    bandwidth=128,
    # These are guesses. A round has several loads in flight.
    start_latency=200,
    load_latency=30,
    staged_latency=120,
    gather_latency=4,
    join_latency=200,
    slice_latency=10,
    dependent_latency=8,
)

MOBILE = Costs(
    "mobile",
    unit_flops=25e9,
    launch_seconds=12e-6,
    launch_cycles=12000,
    # A Mali work-item has 64 registers, and using over 32 halves the work-items that a core holds.
    # With these counts, the tiles that fit are those that Mesa builds for a Mali-G610 unspilled.
    occupancy=Occupancy(
        unit_items=1024,
        unit_registers=32 * 1024,
        item_registers=64,
        unrolled_registers=64,
        register_step=32,
        fixed_registers=18,
        chunk_registers=2,
        slice_registers=12,
    ),
    tiles=_MALI_TILES,
)
"""Mali, Adreno and their like. It is an estimate: no such GPU has been timed."""

ADRENO = replace(MOBILE, tiles=replace(_MALI_TILES, load=2, issued=2))
"""A compute unit runs two subgroups of 64 in a cycle, and a load takes its offset as it is."""

CPU_DRIVER = replace(DESKTOP, family="cpu driver", unit_flops=25e9)
"""OpenCL drivers that run on the processor, such as PoCL. They serve for tests."""
