"""Non-maximum suppression, with the classes shared among threads.

A class's candidates go into a heap, so that only those that are looked at are ever sorted. Each is
then tested against the boxes kept so far, a vector of them at a time.
"""

from __future__ import annotations

from edgefuse import expr as E
from edgefuse.dtypes import F32, I32, I64, INDEX
from edgefuse.expr import Expr
from edgefuse.kernel import ir
from edgefuse.templates.candidates import NO_KEY, box_at, key_of, limit_of, position_of, too_close
from edgefuse.templates.context import KernelContext
from edgefuse.templates.cpu.scratch import thread_scratch
from edgefuse.templates.sweep import count_tasks, shape_text, task_loop, vector_loop


class Suppression:
    def __init__(self, context: KernelContext) -> None:
        self.context, self.builder, self.lanes = context, context.builder, context.target.lanes
        self.scores, self.length = context.group.anchors[0].inputs[1], context.group.domain[2]
        images, classes, boxes = self.scores.shape
        self.rows = images * classes
        self.tasks = count_tasks(context, self.scores.size // 2, self.rows)
        self.heap, self.heap_start = thread_scratch(context, "heap", I64, boxes + 1, self.tasks)
        self.stride = E.ceil_div(E.smaller(self.length, boxes), self.lanes) * self.lanes
        self.kept, self.kept_start = thread_scratch(
            context, "kept", F32, 4 * self.stride, self.tasks
        )

    def emit(self) -> None:
        context, builder, unused = self.context, self.builder, E.const(-1, I32)
        with task_loop(builder, "row", self.tasks, self.rows) as number:
            row = E.unflatten(number, E.exprs(self.scores.shape[:2]))
            vector_loop(
                builder, "slot", self.length, self.lanes, lambda n: context.store((*row, n), unused)
            )
            waiting = self._collect(row)
            parents = builder.let("parents", waiting // 2)
            with builder.loop("done", parents) as done:
                slot = parents - 1 - done
                self._sink(slot, self._get(slot), waiting)
            self._choose(row, waiting)
        context.launch("suppress", f"suppress over {shape_text(self.scores.shape)}", [self.tasks])

    def _get(self, slot: Expr) -> Expr:
        return self.builder.let("key", ir.load(self.heap, self.heap_start + slot))

    def _put(self, slot: Expr, key: Expr) -> None:
        self.builder.store(self.heap, self.heap_start + slot, key)

    def _collect(self, row: tuple[Expr, ...]) -> Expr:
        """Lists the keys of the candidates, and gives the register that counts them."""
        builder, boxes, width = self.builder, E.as_expr(self.scores.shape[2]), 2 * self.lanes
        count, held = builder.register("waiting", E.ZERO), builder.array("scores", F32, width)

        def append(score: Expr, position: Expr) -> None:
            self._put(count, key_of(score, position))
            builder.assign(count, count + score.eq(score).cast(INDEX))

        with builder.loop("vector", boxes // width) as n:
            first = n * width
            loaded = self.context.load(self.scores, (*row, first + E.lane(width)))
            scores = builder.let("scores", ir.splat(loaded, width))
            with builder.when(ir.fold_lanes("or", scores.eq(scores))):
                builder.store(held, E.lane(width), scores)
                with builder.loop("lane", width) as lane:
                    append(builder.let("score", ir.load(held, lane)), first + lane)
        with builder.loop("at", boxes, start=boxes // width * width) as n:
            append(builder.let("score", self.context.load(self.scores, (*row, n))), n)
        self._put(count, NO_KEY)  # Gives the last parent a second child.
        return count

    def _sink(self, start: Expr, key: Expr, size: Expr) -> None:
        """Puts `key` at `start` or below, moving up the greater keys on its way."""
        builder = self.builder
        slot, end = builder.register("slot", start), builder.register("end", size)
        with builder.repeat_while(slot * 2 + 1 < end):
            left = builder.let("left", slot * 2 + 1)
            a, b = self._get(left), self._get(left + 1)
            greater = builder.let("greater", E.maximum(a, b))
            with builder.when(key < greater):
                self._put(slot, greater)
                builder.assign(slot, left + (a < b).cast(INDEX))
            with builder.otherwise():
                builder.assign(end, E.ZERO)
        self._put(slot, key)

    def _choose(self, row: tuple[Expr, ...], waiting: Expr) -> None:
        context, builder = self.context, self.builder
        limit, count = limit_of(context), builder.register("kept", E.ZERO)
        with builder.repeat_while((waiting > 0) & (count < limit)):
            position = builder.let("position", position_of(self._get(E.ZERO)))
            box = box_at(context, row[0], position)
            builder.assign(waiting, waiting - 1)
            last = self._get(waiting)
            self._put(waiting, NO_KEY)
            self._sink(E.ZERO, last, waiting)
            with builder.when(self._is_apart(box, count)):
                for n, side in enumerate(box):
                    builder.store(self.kept, self.kept_start + n * self.stride + count, side)
                context.store((*row, count), position.cast(I32))
                builder.assign(count, count + 1)

    def _is_apart(self, box: list[Expr], count: Expr) -> Expr:
        """Whether `box` is clear of the `count` boxes that are kept."""
        builder, lanes = self.builder, E.lane(self.lanes)
        tested, apart = builder.register("tested", E.ZERO), builder.register("apart", E.TRUE)
        with builder.repeat_while(apart & (tested < count)):
            first = builder.let("first", self.kept_start + tested)
            others = [ir.load(self.kept, first + n * self.stride + lanes) for n in range(4)]
            filled = lanes.cast(I32) < builder.let("left", (count - tested).cast(I32))
            builder.assign(
                apart, ~ir.fold_lanes("or", too_close(self.context, box, others) & filled)
            )
            builder.assign(tested, tested + self.lanes)
        return apart
