"""The types and shapes of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from edgefuse import expr as E
from edgefuse.dtypes import dtype_of
from edgefuse.errors import Error, ModelError, NeedsDataError
from edgefuse.graph import Trace, Value, tracing
from edgefuse.importers.model_file import TensorSpec
from edgefuse.importers.onnx.messages import pb
from edgefuse.importers.onnx.tensors import element_type, text

_TRIAL_EXTENTS = (32, 1, 224)


def declared_spec(info: pb.ValueInfoProto) -> TensorSpec | None:
    """None if the file gives no type."""
    name, declared = text(info.name), info.type
    if declared.HasField("optional_type"):  # It is taken to be always there.
        declared = declared.optional_type.elem_type
    kind = declared.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise ModelError(
            f'"{name}" is of {kind.replace("_", " ")}; the inputs and outputs of a model must be '
            "tensors"
        )
    tensor = declared.tensor_type
    if not tensor.elem_type:
        return None
    try:
        dtype = element_type(tensor.elem_type)
    except ModelError as error:
        raise ModelError(f'"{name}": {error}') from error
    shape = tuple(map(_extent, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(name, dtype.numpy, shape)


def _extent(dim: pb.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?") else text(dim.dim_param)


def inferred_specs(
    proto: pb.ModelProto,
    names: Sequence[str],
    inputs: Sequence[TensorSpec],
    trace: Callable[[Mapping[str, Value]], Sequence[Value]],
) -> list[TensorSpec]:
    """Specs for outputs that the file does not describe.

    A trial trace knows every operator, but must guess the dynamic extents. Where no guess fits,
    onnx's own inference decides, which needs no extents and knows only the standard's operators.
    """
    failures = []
    for extent in _TRIAL_EXTENTS:
        try:
            return _traced_specs(names, inputs, trace, extent)
        except Error as error:
            failures.append(error)
            if all(map(_is_static, inputs)):
                raise
    import onnx

    try:
        graph = onnx.shape_inference.infer_shapes(proto).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise failures[0] from error
    infos = {text(info.name): info for info in (*graph.input, *graph.value_info, *graph.output)}
    specs = [declared_spec(infos[name]) if name in infos else None for name in names]
    if None in specs:
        raise ModelError(f'the type of "{names[specs.index(None)]}" is unknown: {failures[0]}')
    return [spec for spec in specs if spec]


def _is_static(spec: TensorSpec) -> bool:
    return spec.shape is not None and all(isinstance(size, int) for size in spec.shape)


def _traced_specs(
    names: Sequence[str],
    inputs: Sequence[TensorSpec],
    trace: Callable[[Mapping[str, Value]], Sequence[Value]],
    extent: int,
) -> list[TensorSpec]:
    feeds = {}
    for spec in inputs:
        sizes = enumerate((None,) if spec.shape is None else spec.shape)
        shape = [size if isinstance(size, int) else extent if axis else 1 for axis, size in sizes]
        feeds[spec.name] = Value(shape, dtype_of(spec.dtype))
    trial = Trace()
    try:
        with tracing(trial):
            results = trace(feeds)
    except (NeedsDataError, Error) as error:
        if isinstance(error, Error) and not trial.symbols.guessed:
            raise
        ones = {
            x: np.broadcast_to(np.ones((), x.dtype.numpy), E.hints(x.shape)) for x in feeds.values()
        }
        with tracing(Trace(examples=ones)) as trial:
            results = trace(feeds)
    exact = all(map(_is_static, inputs)) and not trial.effects
    return [
        TensorSpec(name, y.dtype.numpy, E.hints(y.shape) if exact else (None,) * y.ndim)
        for name, y in zip(names, results, strict=True)
    ]
