from edgefuse.compat.onnxruntime._exceptions import *  # noqa: F403
from edgefuse.compat.onnxruntime._names import *  # noqa: F403
