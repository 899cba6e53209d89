from _edgefuse_stand_in import become

become(__name__, "edgefuse.compat.armnn", version="22.0.0")
