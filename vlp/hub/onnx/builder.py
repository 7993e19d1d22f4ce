"""Builds an ONNX graph around a traced network, for the steps that torch cannot trace, such as loops and NMS."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from vlp.hub.onnx.tracing import OPSET, trace

FLOAT, DOUBLE, BOOL = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.BOOL
UINT8, INT32, INT64 = ir.DataType.UINT8, ir.DataType.INT32, ir.DataType.INT64
Shape = Sequence[int | str]
_IR_VERSION = 10
_TRACED_LENGTH = 3  # Tracing would fix an axis of 0 or 1.
_MAX_BYTES_IN_ONE_FILE = 1536 << 20  # A protocol buffer ends at 2 GiB.


def _operator(name: str, reflected: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda self, other: self.op.node(name, *((other, self) if reflected else (self, other)))


class Symbol(ir.Value):
    """A tensor of a graph that is being built. Arithmetic on it adds nodes, and never converts a type."""

    def __init__(self, op: "OnnxBuilder", name: str) -> None:
        super().__init__(name=name)
        self.op = op

    __array_ufunc__ = None  # So that NumPy leaves `array * symbol` to us.
    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__ = _operator("And")

    def to(self, dtype: ir.DataType) -> "Symbol":
        return self.op.Cast(self, to=dtype)

    def at(self, indices: Any, axis: int = 0) -> "Symbol":
        return self.op.Gather(self, indices, axis=axis)


class _Argument(NamedTuple):
    value: Symbol
    example: Tensor
    axes: Mapping[int, str]


class OnnxBuilder:
    """One ONNX file. Each ONNX operator is a method, as in `op.Concat(a, b, axis=0)`.

    An argument that is no `Symbol` becomes a constant of NumPy's type for it, so an int is int64 and a float float64.
    """

    def __init__(self) -> None:
        self._numbers = count()
        self._inputs: list[Symbol] = []
        self._outputs: list[Symbol] = []
        self._nodes: list[ir.Node] = []
        self._weights: list[ir.Value] = []
        self._arguments: dict[str, _Argument] = {}

    def __getattr__(self, operator: str) -> Callable[..., Symbol]:
        return partial(self.node, operator)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> Symbol:
        return self._add(operator, inputs, attributes, 1)[0]

    def constant(self, value: Any) -> Symbol:
        return self.node("Constant", value=ir.tensor(np.asarray(value)))

    def input(self, name: str, dtype: ir.DataType, shape: Shape) -> Symbol:
        self._inputs.append(self._symbol(dtype, shape, name))
        return self._inputs[-1]

    def optional_float(self, name: str, default: float) -> Symbol:
        """A scalar float32 input that the caller may leave out."""
        given = self.input(name, FLOAT, [])
        given.type = ir.OptionalType(given.type)
        return self.choose(
            self.OptionalHasElement(given),
            lambda: self.OptionalGetElement(given),
            lambda: self.constant(np.float32(default)),
        )

    def output(self, name: str, value: Symbol, dtype: ir.DataType, shape: Shape) -> None:
        self._outputs.append(self.named(name, value))
        self._outputs[-1].dtype, self._outputs[-1].shape = dtype, ir.Shape(shape)

    def named(self, name: str, value: Symbol) -> Symbol:
        """Under a name by which `OnnxSession` can return it."""
        value = self.Identity(value)
        value.name = name
        return value

    def feed(self, name: str, value: Symbol, example: Tensor, axes: Mapping[int, str] | None = None) -> None:
        """Makes `value` an argument of the network, which is traced on `example`. Only its `axes` may vary."""
        self._arguments[name] = _Argument(value, example, axes or {})

    def network_input(self, name: str, dtype: ir.DataType, shape: Shape) -> None:
        """An input of the file that goes to the network as it is."""
        axes = {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
        sizes = [_TRACED_LENGTH if isinstance(size, str) else size for size in shape]
        self.feed(name, self.input(name, dtype, shape), torch.from_numpy(np.ones(sizes, dtype.numpy())), axes)

    def network(self, module: nn.Module, function: Callable[..., Any]) -> list[Symbol]:
        """The outputs of `function`, which takes what was fed, by name, and uses the weights of `module`."""
        examples = {name: argument.example for name, argument in self._arguments.items()}
        axes = {name: argument.axes for name, argument in self._arguments.items()}
        graph = trace(module, function, examples, axes).model.graph
        outputs, nodes, weights = list(graph.outputs), list(graph), list(graph.initializers.values())
        for placeholder, argument in zip(graph.inputs, self._arguments.values(), strict=True):
            placeholder.replace_all_uses_with(argument.value)
        graph.outputs.clear()
        graph.initializers.clear()
        graph.remove(nodes)
        self._nodes += nodes
        self._weights += weights
        return [self.Identity(value) for value in outputs]

    def outputs_of(self, operator: str, index: int) -> list[Symbol]:
        """That output of every such node so far, in the loop that is being built if there is one."""
        return [self.Identity(node.outputs[index]) for node in list(self._nodes) if node.op_type == operator]

    def sorted_descending(self, values: Symbol) -> list[Symbol]:
        """A vector's values and their indices."""
        return self._add("TopK", [values, self.Shape(values)], {}, 2)

    def choose(self, condition: Symbol, if_true: Callable[[], Symbol], if_false: Callable[[], Symbol]) -> Symbol:
        """Only the chosen branch runs."""
        branches = {}
        for branch, make in (("then_branch", if_true), ("else_branch", if_false)):
            result, nodes = self._recorded(make)
            branches[branch] = ir.Graph([], [result], nodes=nodes, name=f"{result.name}_{branch}")
        return self.If(condition, **branches)

    def repeat(self, times: Any, state: Symbol, dtype: ir.DataType, step: Callable[[Symbol, Symbol], Symbol]) -> Symbol:
        """`state = step(index, state)` for each index below `times`."""
        carried = self._symbol(dtype)
        return self._loop(times, [state], [carried], lambda index: [step(index, carried)])[0]

    def stacked(self, times: int, step: Callable[[Symbol], Sequence[Symbol]]) -> list[Symbol]:
        """Each result of `step(index)`, stacked over the indices below `times`."""
        if times == 1:
            return [self.Unsqueeze(result, [0]) for result in step(self.constant(0))]
        return self._loop(times, [], [], step)

    def save(self, path: Path, metadata: Mapping[str, str] | None = None) -> None:
        graph = ir.Graph(
            self._inputs,
            self._outputs,
            nodes=self._nodes,
            initializers=self._weights,
            opset_imports={"": OPSET},
            name=path.stem,
        )
        model = ir.Model(graph, ir_version=_IR_VERSION, producer_name="vlp", metadata_props=dict(metadata or {}))
        is_large = sum(weight.const_value.nbytes for weight in self._weights) > _MAX_BYTES_IN_ONE_FILE
        ir.save(model, path, external_data=f"{path.name}.data" if is_large else None)

    def _loop(
        self, times: Any, initial: list[Symbol], carried: list[Symbol], step: Callable[[Symbol], Sequence[Symbol]]
    ) -> list[Symbol]:
        """The nodes that are the same in every pass, such as an image encoder's, run once before the loop."""
        index, going = self._symbol(INT64, []), self._symbol(BOOL, [])
        results, nodes = self._recorded(lambda: [self.Identity(value) for value in (going, *step(index))])
        varying, body = {index, going, *carried}, []
        for node in nodes:
            if node.outputs[0] in results or not varying.isdisjoint(_values_read(node)):
                varying.update(node.outputs)
                body.append(node)
            else:
                self._nodes.append(node)
        graph = ir.Graph([index, going, *carried], results, nodes=body, name=f"{index.name}_body")
        return self._add("Loop", [times, True, *initial], {"body": graph}, len(results) - 1)

    def _recorded(self, make: Callable[[], Any]) -> tuple[Any, list[ir.Node]]:
        """What `make` returns, and the nodes that it adds, which are kept apart for a subgraph."""
        outer, self._nodes = self._nodes, []
        result = make()
        nodes, self._nodes = self._nodes, outer
        return result, nodes

    def _add(self, operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any], outputs: int) -> list[Symbol]:
        values = [value if isinstance(value, ir.Value) else self.constant(value) for value in inputs]
        results = [self._symbol() for _ in range(outputs)]
        self._nodes.append(ir.node(operator, values, attributes, outputs=results, name=f"{results[0].name}_{operator}"))
        return results

    def _symbol(self, dtype: ir.DataType | None = None, shape: Shape | None = None, name: str = "") -> Symbol:
        symbol = Symbol(self, name or f"vlp_{next(self._numbers)}")
        if dtype is not None:
            symbol.dtype = dtype
        if shape is not None:
            symbol.shape = ir.Shape(shape)
        return symbol


def _values_read(node: ir.Node) -> Iterator[ir.Value]:
    yield from node.inputs
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.value:
                yield from _values_read(inner)
