"""Opens an unpacked Mesa with edgefuse's own Vulkan driver, and builds the kernels that it is sent.

It writes the device's Target and then, for each Code that it reads, the compiler's statistics. All
are pickles. Of other packages, it needs only NumPy.
"""

import ctypes
import os
import pickle
import sys

from edgefuse.printers.spirv import assemble
from edgefuse.runtime.vulkan import drivers, hardware, structures
from edgefuse.runtime.vulkan.capabilities import listed_matrices, target_of
from edgefuse.runtime.vulkan.native import listed
from edgefuse.runtime.vulkan.pipelines import Pipeline

_Features = structures.declare(1000269000, "u32 pipelineExecutableInfo")
_Which = structures.declare(1000269003, "u64 pipeline u32 _")
_Statistic = structures.declare(1000269004, "char name*256 _*256 u32 format u64 value")
_KEEP_STATISTICS, _FLOAT = 0x40, 3


def statistics(device, code):
    pipeline = Pipeline(device, code, assemble(code.source), 0, _KEEP_STATISTICS)
    name = b"vkGetPipelineExecutableStatisticsKHR"
    address = device.hardware.calls.GetDeviceProcAddr(device.handle, name)
    ask = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(address)
    found = listed(ask, _Statistic, device.handle, _Which(pipeline=pipeline.handle))
    return {x.name.decode(): x.value for x in found if x.format != _FLOAT}


def main():
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # Drivers print there.
    extension = "VK_KHR_pipeline_executable_properties"
    hardware.EXTENSIONS[extension] = hardware.NEVER, _Features, None
    (driver,) = drivers()
    pickle.dump((target_of(driver.hardware), listed_matrices(driver.hardware)), answers)
    while sys.stdin.buffer.peek():
        pickle.dump(statistics(driver.device, pickle.load(sys.stdin.buffer)), answers)
    os._exit(0)  # The stand-in would never finish what a driver queues as it closes.


if __name__ == "__main__":
    main()
