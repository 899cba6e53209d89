from _edgefuse_stand_in import become

become(__name__, "edgefuse.compat.litert", version="2.4.1")
