"""Reads an OpenCL device into a Target."""

from __future__ import annotations

from dataclasses import replace

import pyopencl as cl

from edgefuse.target import Target, costs, gpus

_DOT4 = {
    "cl_arm_integer_dot_product_int8": "arm",
    "cl_qcom_dot_product8": "qcom",
    "cl_khr_integer_dot_product": "khr",
}
_ROUNDED = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
_LARGEST_GROUP = 256
"""Devices state more, but few allow it to a kernel that uses many registers."""
_UNKNOWN_UNITS, _USUAL_UNITS = 9999, 2
"""What rusticl reports for an Adreno, and what such a chip has."""
_INTEL_UNITS_PER_CORE = 16
"""Intel's driver counts execution units of 8 lanes, where others count cores of 64 or 128."""


def target_of(device: cl.Device) -> Target:
    extensions = device.extensions.split()
    x, y, z = device.max_work_item_sizes[:3]
    target = replace(
        _family(device, extensions),
        name=device.name.strip(),
        version=f"{device.platform.version}; {device.version}; {device.driver_version}",
        compute_units=_compute_units(device),
        shares_host_memory=bool(device.host_unified_memory),
        max_allocation=device.max_mem_alloc_size,
        has_float64="cl_khr_fp64" in extensions,
        has_half_arithmetic="cl_khr_fp16" in extensions,
        has_int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        has_fma=bool(device.single_fp_config & cl.device_fp_config.FMA),
        rounds_division=bool(device.single_fp_config & _ROUNDED),
        dot4=next((name for extension, name in _DOT4.items() if extension in extensions), ""),
        max_group_size=min(device.max_work_group_size, x, _LARGEST_GROUP),
        max_group_shape=(x, y, z),
        local_memory_bytes=device.local_mem_size,
        max_texels=device.image_max_buffer_size if device.image_support else 0,
    )
    if "cl_nv_device_attribute_query" not in extensions:
        return target
    major, minor = device.compute_capability_major_nv, device.compute_capability_minor_nv
    target = replace(target, has_half_arithmetic=False, costs=costs.for_nvidia_opencl(target.costs))
    return gpus.with_ptx(target, 10 * major + minor)


def _family(device: cl.Device, extensions: list[str]) -> Target:
    if device.type & cl.device_type.CPU:
        return gpus.CPU_DRIVER
    if device.vendor_id == gpus.QUALCOMM or any(name.startswith("cl_qcom_") for name in extensions):
        return gpus.ADRENO
    if device.vendor_id == gpus.INTEL:
        return gpus.INTEL_GRAPHICS
    # Phone GPUs report dedicated local memory too, but do better with their caches.
    is_phone = any(name.startswith(("cl_arm_", "cl_img_")) for name in extensions)
    is_dedicated = device.local_mem_type == cl.device_local_mem_type.LOCAL
    # Rusticl calls every GPU's local memory global.
    is_desktop = device.vendor_id in (gpus.AMD, gpus.NVIDIA) or (is_dedicated and not is_phone)
    return gpus.DESKTOP if is_desktop else gpus.MOBILE


def _compute_units(device: cl.Device) -> int:
    units = device.max_compute_units
    if units >= _UNKNOWN_UNITS:
        return _USUAL_UNITS
    is_intel_gpu = device.vendor_id == gpus.INTEL and not device.type & cl.device_type.CPU
    if is_intel_gpu and device.platform.name != "rusticl":
        return -(-units // _INTEL_UNITS_PER_CORE)
    return units


def build_options(device: cl.Device) -> list[str]:
    exact = device.single_fp_config & _ROUNDED
    return ["-cl-std=CL1.2", "-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(exact)]
