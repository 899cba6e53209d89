"""What a template is given: a group, and callbacks that load its operands and store its results.

A template never sees the fused elementwise work or the layouts. It asks `load` for an element of
an anchor's input, at any index, and hands each finished element to `store`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from edgefuse import expr as E
from edgefuse.dtypes import F16, F32, Array, DType, dtype_of
from edgefuse.expr import Dim, Expr
from edgefuse.fusion import Group, Storage
from edgefuse.graph import Value
from edgefuse.graph import primitives as P
from edgefuse.graph.elements import Load, element
from edgefuse.kernel import halves, ir
from edgefuse.kernel.builder import Builder
from edgefuse.options import Options
from edgefuse.reference import fold
from edgefuse.target import Target
from edgefuse.templates.constants import SMALL_CONSTANT, aligned, fits_half, is_expanded


@dataclass(frozen=True, eq=False)
class Packed:
    """A constant in the form that one kernel reads."""

    data: Array
    source: Value | None


@dataclass(frozen=True, eq=False)
class Scratch:
    """Part of the arena that holds no tensor. It lives from its first kernel to its last."""

    stem: str
    dtype: DType
    count: Dim


Backing = Value | Packed | Scratch
_HUGE = 1 << 30
"""Bytes or elements from which a GPU needs 64-bit indices."""


class KernelContext:
    def __init__(
        self,
        group: Group,
        storage: Storage,
        target: Target,
        options: Options,
        choice: int,
        room: int,
        handed: dict[Group, object] | None = None,
    ) -> None:
        self.group, self.storage, self.target, self.options = group, storage, target, options
        self.room = room
        """Bytes of scratch that would not enlarge the arena much. It is advice, never a limit."""
        self.choice = choice
        """Which of a template's candidates the tuner asks for; 0 is the default."""
        self.builder = Builder()
        """For the kernel being written; `launch` replaces it."""
        self.kernels: list[ir.Kernel] = []
        self.conditions: list[Expr] = []
        """What the kernels assume of symbolic sizes."""
        self.backing: dict[ir.Buffer, Backing] = {}
        self.supplied: dict[Value, Load] = {}
        """Tensors that the template itself holds, such as the result of an upstream group."""
        self.handed = {} if handed is None else handed
        """What earlier groups' templates have done for later ones. A whole program shares it."""
        self._buffers: dict[tuple[Value, bool], ir.Buffer] = {}
        self._when = E.TRUE

    def load(self, value: Value, index: Sequence[E.Operand], valid: Expr = E.TRUE) -> Expr:
        """An element, or a vector if the index has lanes. Where not `valid`, memory is not
        touched and the result is unspecified: use `load_padded` for a defined one."""
        return _Reader(self, self.group, (), {}).load(value, tuple(map(E.as_expr, index)), valid)

    def load_padded(
        self, value: Value, index: Sequence[E.Operand], valid: Expr, fill: float = 0
    ) -> Expr:
        x = self.load(value, index, valid)
        plain = x.args[0] if x.op == "cast" and x.dtype.is_float else x
        if fill == 0 and plain.op == "load" and plain.args[1] is valid:
            return x
        return E.select(valid, x, fill)

    def evaluate(
        self, group: Group, value: Value, point: Sequence[E.Operand], results: Mapping[Value, Expr]
    ) -> Expr:
        """A member of `group`, or a reduction's input, at a point of the group's domain.

        `results` holds the anchors' outputs there.
        """
        at = tuple(map(E.as_expr, point))
        return _Reader(self, group, at, results).load(value, at, E.TRUE)

    def store(
        self,
        point: Sequence[E.Operand],
        results: Mapping[Value, Expr] | Expr | None = None,
        only: Callable[[Value], bool] | None = None,
    ) -> None:
        """Runs the epilogue at a point of the domain, given the anchor's output or outputs there.

        Every lane of the point must be in range. An anchor's tiles may overlap, but a group without
        one stores each point once: it may be overwriting its input.
        """
        if isinstance(results, Expr):
            results = {self.group.anchors[0].output: results}
        reader = _Reader(self, self.group, tuple(map(E.as_expr, point)), results or {})
        values = [y for y in self.group.stored if only is None or only(y)]
        elements = [reader.load(y, (), E.TRUE) for y in values]
        for y, result in zip(values, elements, strict=True):
            buffer, position = self.address(y, reader.index_of(y), writable=True)
            self.builder.store(buffer, position, self._converted(result, buffer.dtype))

    def _converted(self, x: Expr, dtype: DType) -> Expr:
        in_halves = self._works_in_halves and (x.dtype, dtype) == (F32, F16)
        return halves.narrowed(x) if in_halves else x.cast(dtype)

    @property
    def allows_halves(self) -> bool:
        """Whether the options ask for half arithmetic, and the target has it."""
        is_asked = self.options.precision == "fp16" and self.options.fast_math
        return is_asked and self.target.has_half_arithmetic

    @property
    def _works_in_halves(self) -> bool:
        """Whether elementwise work does too. A processor's conversions are slow."""
        return self.allows_halves and not self.target.has_work_groups

    def address(
        self, value: Value, index: Sequence[E.Operand], *, writable: bool = False
    ) -> tuple[ir.Buffer, Expr]:
        """Where an element of a tensor that is in memory is."""
        root, position = self.storage.address(value, tuple(map(E.as_expr, index)), self.load)
        if (root, writable) not in self._buffers:
            if root.is_constant:
                buffer = self.constant("table", fold(root), root)
            else:
                buffer = self._buffer(
                    "out" if writable else "in", self.storage.dtype(root), writable, root
                )
            self._buffers[root, writable] = buffer
        return self._buffers[root, writable], position

    def constant(self, stem: str, data: Array, source: Value | None = None) -> ir.Buffer:
        """A buffer that holds `data` in row-major order: packed weights, computed from `source`."""
        data = aligned(data)
        bounds = None
        if data.dtype.kind in "iu" and 0 < data.size <= SMALL_CONSTANT:
            bounds = (int(data.min()), int(data.max()))
        elif self._works_in_halves and 0 < data.size <= SMALL_CONSTANT and data.dtype == F32.numpy:
            bounds = halves.RANGE if fits_half(data) else None
        return self._buffer(stem, dtype_of(data.dtype), False, Packed(data, source), bounds)

    def scratch(self, stem: str, dtype: DType, count: Dim) -> ir.Buffer:
        """`count` elements of the arena, shared by the group's kernels and by all threads."""
        return self.buffer_of(Scratch(stem, dtype, count))

    def buffer_of(self, scratch: Scratch) -> ir.Buffer:
        return self._buffer(scratch.stem, scratch.dtype, True, scratch)

    def _buffer(
        self,
        stem: str,
        dtype: DType,
        writable: bool,
        backing: Backing,
        bounds: tuple[int, int] | None = None,
    ) -> ir.Buffer:
        size = backing.data.size if isinstance(backing, Packed) else 0
        buffer = ir.Buffer(f"{stem}{len(self.backing)}", dtype, "global", writable, size, bounds)
        self.backing[buffer] = backing
        return buffer

    @contextmanager
    def dry_run(self) -> Iterator[Builder]:
        """Lets a template write statements only to look at them."""
        real, self.builder = self.builder, Builder()
        try:
            yield self.builder
        finally:
            self.builder = real

    @contextmanager
    def only_when(self, condition: Expr) -> Iterator[None]:
        """Kernels launched within it are skipped at the sizes where `condition` is false."""
        outer, self._when = self._when, self._when & condition
        try:
            yield
        finally:
            self._when = outer

    def launch(
        self,
        name: str,
        comment: str,
        grid: Sequence[E.Operand],
        block: Sequence[int] = (1,),
        *,
        has_few_grids: bool = False,
    ) -> None:
        """Ends the kernel being written. A group's kernels run one after another."""
        body = self.builder.body
        statements = list(ir.statements(body))
        nodes = list(E.postorder(x for statement in statements for x in ir.expressions(statement)))
        used = {node.attr for node in nodes if node.op == "load"}
        for statement in statements:
            used.update(
                [statement.buffer]
                if isinstance(statement, ir.Store)
                else getattr(statement, "buffers", ())
            )
        parameters = tuple(buffer for buffer in self.backing if buffer in used)
        symbols = tuple(node for node in nodes if E.is_symbol(node))
        operands = [x for part in self.group.chain() for node in part.nodes for x in node.inputs]
        counts = [E.volume(self.group.domain), *(x.size for x in operands)]
        counts += map(self._nbytes, parameters)
        wide = self.target.index_bits < 64 and self._needs_wide_indices(counts)
        first, *others = map(E.as_expr, grid)
        arrays, sizes = tuple(self.builder.arrays), (E.select(self._when, first, 0), *others)
        code = tuple(block), body, wide, has_few_grids
        self.kernels.append(ir.Kernel(name, comment, parameters, symbols, arrays, sizes, *code))
        self.builder = Builder()

    def _nbytes(self, buffer: ir.Buffer) -> Dim:
        backing = self.backing[buffer]
        if isinstance(backing, Packed):
            return backing.data.nbytes
        count = backing.count if isinstance(backing, Scratch) else backing.size
        return count * buffer.dtype.itemsize

    def _needs_wide_indices(self, counts: Sequence[Dim]) -> bool:
        small = [count < _HUGE for count in E.exprs(counts)]
        unsure = [condition for condition in small if not condition.is_const]
        if E.FALSE in small or (unsure and self.options.wide):
            return True
        self.conditions += unsure
        return False


class _Reader:
    """Builds the expressions for one point of a group's domain."""

    def __init__(
        self, context: KernelContext, group: Group, point: P.Index, results: Mapping[Value, Expr]
    ) -> None:
        self._context, self._group = context, group
        self._members = group.members if len(point) == len(group.domain) else {}
        self._known: dict[object, Expr] = dict(results.items())
        self._point = P.bind_axes(group.domain, point) if point else {}

    def index_of(self, member: Value) -> P.Index:
        return tuple([E.transform(x, self._point) for x in self._members[member]])

    def load(self, value: Value, index: P.Index, valid: Expr) -> Expr:
        member = value in self._members
        key = value if member else (value, index, valid)
        if key not in self._known:
            if member:
                assert value.node is not None
                at = () if isinstance(value.op, P.View) else self.index_of(value)
                self._known[key] = self._member(value, at)
            else:
                self._known[key] = self._other(value, index, valid)
        return self._known[key]

    def _member(self, value: Value, index: P.Index) -> Expr:
        assert value.node is not None
        if isinstance(value.op, P.View):
            if value.inputs[0] in self._members and self._group.anchors:
                return self.load(value.inputs[0], (), E.TRUE)
            index = self.index_of(value)
        return element(value.node, index, E.TRUE, self.load)

    def _other(self, value: Value, index: P.Index, valid: Expr) -> Expr:
        context = self._context
        if value in context.supplied:
            return context.supplied[value](value, index, valid)
        if valid is E.FALSE or E.as_expr(value.size) is E.ZERO:
            return E.const(0, value.dtype)
        if value.is_constant and not is_expanded(value):
            if value.size == 1 and not value.dtype.is_narrow:
                return E.const(fold(value).item(), value.dtype)
        elif value not in context.storage.fused.in_memory:
            assert value.node is not None
            return element(value.node, index, valid, self.load)
        buffer, position = context.address(value, index)
        return ir.load(buffer, position, valid).cast(value.dtype)
