from _edgefuse_stand_in import become

become(__name__, "edgefuse.compat.onnxruntime")
