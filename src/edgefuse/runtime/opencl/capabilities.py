"""Reads an OpenCL device into a Target."""

from __future__ import annotations

import pyopencl as cl

from edgefuse.target import Target

_DOT4 = {
    "cl_arm_integer_dot_product_int8": "arm",
    "cl_qcom_dot_product8": "qcom",
    "cl_khr_integer_dot_product": "khr",
}
_ROUNDED = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
_LARGEST_GROUP = 256
"""Devices state more, but few allow it to a kernel that uses many registers."""


def target_of(device: cl.Device) -> Target:
    extensions = device.extensions.split()
    ptx = 0
    if "cl_nv_device_attribute_query" in extensions:
        ptx = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    dot4 = next((name for extension, name in _DOT4.items() if extension in extensions), "")
    x, y, z = device.max_work_item_sizes[:3]
    # Phone GPUs report dedicated local memory too, but do better with their caches.
    is_desktop = device.local_mem_type == cl.device_local_mem_type.LOCAL and not any(
        name.startswith(("cl_qcom_", "cl_arm_", "cl_img_")) for name in extensions
    )
    return Target(
        name=device.name.strip(),
        dialect="opencl",
        version=f"{device.platform.version}; {device.version}; {device.driver_version}",
        has_float64="cl_khr_fp64" in extensions,
        max_allocation=device.max_mem_alloc_size,
        dot4="ptx" if ptx >= 61 else dot4,
        compute_units=device.max_compute_units,
        busy_items=1 if device.type & cl.device_type.CPU else 512 if is_desktop else 256,
        max_group_size=min(device.max_work_group_size, x, _LARGEST_GROUP),
        max_group_shape=(x, y, z),
        local_memory_bytes=device.local_mem_size,
        fast_local_memory=is_desktop,
        has_fma=bool(device.single_fp_config & cl.device_fp_config.FMA),
        rounds_division=bool(device.single_fp_config & _ROUNDED),
        max_texels=device.image_max_buffer_size if device.image_support else 0,
        ptx=ptx,
    )


def build_options(device: cl.Device) -> list[str]:
    exact = device.single_fp_config & _ROUNDED
    return ["-cl-std=CL1.2", "-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
