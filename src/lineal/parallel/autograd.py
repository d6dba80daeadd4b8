"""The two exchanges with their gradients. Each is the other's backward."""

from typing import Any

import torch
from torch import Tensor

from lineal import ops
from lineal.core.formats import UNSCALED
from lineal.core.operand import Copies, Operand, plain, present
from lineal.core.recipe import Recipe, activation_scaling
from lineal.parallel import schedule
from lineal.parallel.message import Layout
from lineal.parallel.shards import Shards
from lineal.parallel.transport import Transport
from lineal.parallel.weights import Factor, LocalWeight, multiply_into


class Exchange:
    """What the nodes of one exchange have in common. Between passes it holds no tensor."""

    def __init__(
        self, transport: Transport, shards: Shards, recipe: Recipe, dtype: torch.dtype, sparse: bool
    ) -> None:
        self.transport, self.shards, self.recipe, self.dtype = transport, shards, recipe, dtype
        self.scaling = activation_scaling(recipe, sparse=sparse)
        self.quantizes_dw = recipe.quantize_weight_grad and self.scaling != UNSCALED
        self.resends_for_dw = self.scaling != UNSCALED and not self.quantizes_dw
        """The weight gradient wants unquantized values, which the message does not have."""
        self.products: list[tuple[Operand, Factor]] = []
        self.x_columns: Operand | None = None
        self._pass = -1

    def layout(self, columns: int) -> Layout:
        return Layout(columns, self.scaling, self.dtype)

    def copies(self, matrix: Tensor, rowwise: bool, columnwise: bool) -> Copies:
        """A local matrix as the matmuls read it. The columnwise copy is for the weight gradient."""
        quantized = columnwise and self.quantizes_dw
        rows = columns = None
        if rowwise or quantized:
            source = matrix.to(self.dtype) if self.scaling == UNSCALED else matrix
            rows, columns = ops.quantize(
                source, self.scaling, rowwise=rowwise, columnwise=quantized
            )
        return rows, plain(matrix.to(self.dtype).T) if columnwise and not quantized else columns

    def gathered_columns(self, kept: Tensor, columns: int) -> Operand:
        """The columnwise copy of all shards, from their message, or from the local shard."""
        layout = self.layout(columns)
        if self.resends_for_dw:
            layout = layout._replace(scaling=UNSCALED)
            kept = schedule.gather(self.transport, kept, self.shards.rows, layout)
        return ops.transpose(layout.operand(kept))

    def begin_backward(self) -> None:
        """A pass that asked only for a weight's gradient leaves products that nothing summed."""
        current = torch._C._current_graph_task_id()
        if self._pass != current:
            self._pass, self.products, self.x_columns = current, [], None


class Gathered:
    """A shard that the first projection gathers and the later ones reuse.

    In backward each projection only leaves its factors in the exchange. The node that they all
    lead to multiplies them chunk by chunk, in a single reduce-scatter.
    """

    def __init__(self, x: Tensor, exchange: Exchange) -> None:
        self.exchange, self.matrix = exchange, x.detach().flatten(0, -2)
        self.message: Tensor | None = None
        self._link = _ScatterInBackward.apply(x, exchange)

    def project(self, weight: LocalWeight, bias: Tensor | None) -> Tensor:
        y = _Project.apply(self._link, weight.original, bias, weight, self)
        # The view is made outside the Function, so that users may change the result in place.
        return y.view(self.exchange.shards.shape(y.shape[1]))


def project_and_scatter(
    x: Tensor, weight: LocalWeight, bias: Tensor | None, exchange: Exchange, divisor: int = 1
) -> Tensor:
    y = _ProjectAndScatter.apply(x, weight.original, bias, weight, exchange, divisor)
    return y.view(exchange.shards.shape(y.shape[1], exchange.transport.rank))


class _ScatterInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange, ctx.shape, ctx.dtype = exchange, x.shape, x.dtype
        return x.new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        exchange: Exchange = ctx.exchange
        products, exchange.products, exchange.x_columns = exchange.products, [], None
        rows, accumulate = exchange.shards.rows, exchange.recipe.accumulate
        dx = schedule.multiply_and_scatter(
            exchange.transport, products, rows, exchange.dtype, ctx.dtype, accumulate
        )
        return dx.view(ctx.shape), None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        link: Tensor,
        original: Tensor | None,
        bias: Tensor | None,
        weight: LocalWeight,
        gathered: Gathered,
    ) -> Tensor:
        exchange, matrix = gathered.exchange, gathered.matrix
        layout, rows = exchange.layout(matrix.shape[1]), exchange.shards.rows
        accumulate = exchange.recipe.accumulate
        if gathered.message is None:
            gathered.message, y = schedule.gather_and_multiply(
                exchange.transport, matrix, rows, layout, weight.rowwise, bias, accumulate
            )
        else:
            y = matrix.new_empty((sum(rows), weight.shape[0]), dtype=exchange.dtype)
            multiply_into(layout.operand(gathered.message), weight.rowwise, bias, y, accumulate)
        for_dw = matrix if exchange.resends_for_dw else gathered.message
        ctx.save_for_backward(original, for_dw if ctx.needs_input_grad[1] else None)
        ctx.exchange, ctx.weight, ctx.features = exchange, weight.for_backward(), matrix.shape[1]
        return exchange.shards.in_order(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        exchange: Exchange = ctx.exchange
        exchange.begin_backward()
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
        original, for_dw = ctx.saved_tensors
        dy_rows, dy_columns = exchange.copies(exchange.shards.by_rank(dy), needs_dx, needs_dw)
        link = dw = None
        if needs_dx:
            exchange.products.append((present(dy_rows), ctx.weight.transposed(original)))
            link = dy.new_empty(0, dtype=torch.float32)
        if needs_dw:
            x_columns = exchange.x_columns or exchange.gathered_columns(for_dw, ctx.features)
            # Kept for the other projections only if the scatter will come and release it.
            exchange.x_columns = x_columns if needs_dx else None
            dw = ctx.weight.gradient(
                present(dy_columns), x_columns, original.dtype, exchange.recipe.accumulate
            )
        return link, dw, dy.sum(0, dtype=torch.float32) if needs_db else None, None, None


class _ProjectAndScatter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        original: Tensor | None,
        bias: Tensor | None,
        weight: LocalWeight,
        exchange: Exchange,
        divisor: int,
    ) -> Tensor:
        shards, accumulate = exchange.shards, exchange.recipe.accumulate
        x_rows, x_columns = exchange.copies(shards.by_rank(x), True, ctx.needs_input_grad[1])
        ctx.save_for_backward(original, *(x_columns or (None, None))[:2])
        ctx.x_scaling = None if x_columns is None else x_columns.scaling
        ctx.exchange, ctx.weight, ctx.divisor = exchange, weight.for_backward(), divisor
        products = [(present(x_rows), weight.rowwise)]
        result = exchange.dtype if bias is None and divisor == 1 else torch.float32
        y = schedule.multiply_and_scatter(
            exchange.transport, products, shards.rows, exchange.dtype, result, accumulate
        )
        if divisor != 1:
            y /= divisor
        return (y if bias is None else y.add_(bias)).to(exchange.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        exchange: Exchange = ctx.exchange
        transport, shards = exchange.transport, exchange.shards
        needs_dx, needs_dw, needs_db = ctx.needs_input_grad[:3]
        original, x_data, x_scale = ctx.saved_tensors
        layout, accumulate = exchange.layout(dy.shape[1]), exchange.recipe.accumulate
        local = dy if ctx.divisor == 1 else dy / ctx.divisor
        dx = dw = db = None
        if needs_dx:
            transposed = ctx.weight.transposed(original)
            message, dx = schedule.gather_and_multiply(
                transport, local, shards.rows, layout, transposed, None, accumulate
            )
            dx = shards.in_order(dx).view(shards.shape(dx.shape[1]))
        elif needs_dw and not exchange.resends_for_dw:
            message = schedule.gather(transport, local, shards.rows, layout)
        if needs_dw:
            kept = local if exchange.resends_for_dw else message
            dy_columns = exchange.gathered_columns(kept, dy.shape[1])
            x_columns = Operand(x_data, x_scale, ctx.x_scaling)
            dw = ctx.weight.gradient(dy_columns, x_columns, original.dtype, accumulate)
        if needs_db:
            db = _sum_over_ranks(transport, dy.sum(0, dtype=torch.float32))
        return dx, dw, db, None, None, None


def _sum_over_ranks(transport: Transport, vector: Tensor) -> Tensor:
    layout = Layout(len(vector), UNSCALED, vector.dtype)
    message = schedule.gather(transport, vector[None], [1] * transport.size, layout)
    return ops.sum_in_order(layout.operand(message).data.unbind(), torch.float32)


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("a tensor-parallel linear has no second derivative; drop create_graph")
