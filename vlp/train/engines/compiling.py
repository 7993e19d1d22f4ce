"""Regional compilation: `torch.compile` on each repeated block. Like blocks share a graph, so it takes seconds."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import _StopRecomputationError

from data_pipelines.errors import first_words
from vlp.encoders.attention import Layout, load_short_attention
from vlp.modeling.module import TrainingModule

_MAX_STATIC_SHAPES = 4
_ALIGNMENT_BYTES = 16
_DYNAMO_CONFIG = {
    "recompile_limit": 128,  # One class of block needs a graph for each width, micro-batch size and grad mode.
    "optimize_ddp": False,  # It splits a graph at DDP's buckets. A block is small enough to overlap with them whole.
    "specialize_float": True,
}


def compiles_on(device: torch.device) -> bool:
    return device.type == "cuda"


class BlockCompiler:
    """Replaces the `forward` of each of a module's blocks, so that hooks, such as ZeRO-3's, stay outside the graphs."""

    def __init__(self, module: TrainingModule, synced_norms: Collection[nn.Module] = ()) -> None:
        import torch._dynamo
        import torch._functorch.config
        import torch.fx.experimental._config
        import torch.nn.attention.varlen  # It registers operators, which must not happen while a block is traced.

        load_short_attention(next(module.parameters()).device)
        self.enabled = True
        self.failure: str | None = None
        """Why a graph did not compile or run. No new one is made, but a step under way keeps those that work."""
        self._functions: dict[tuple[type, bool], Callable[..., Any]] = {}
        # They hold for one thread only, and activation checkpointing calls a block from autograd's.
        self._configs = (
            torch._dynamo.config.patch(_DYNAMO_CONFIG),
            # A backward graph that does not compile must fail now, while the block can still run eagerly.
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
            # Else two sizes that happen to be equal are taken to be always equal.
            torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        )
        for block in module.repeated_blocks():
            if any(layer in synced_norms for layer in block.modules()):
                continue  # Ranks whose graphs differ could order the collectives differently.
            _use_stochastic_depth(block)
            block.forward = _CompiledForward(block, self)

    @contextmanager
    def paused(self) -> Iterator[None]:
        enabled, self.enabled = self.enabled, False
        try:
            yield
        finally:
            self.enabled = enabled

    def call(self, block: nn.Module, dynamic: bool, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        forward = type(block).forward
        if (key := (type(block), dynamic)) not in self._functions:
            self._functions[key] = torch.compile(forward, dynamic=dynamic)
        try:
            with self._configs[0], self._configs[1], self._configs[2]:
                if self.failure is None:
                    return self._functions[key](block, *arguments, **options)
                with torch.compiler.set_stance("eager_on_recompile"):
                    return self._functions[key](block, *arguments, **options)
        except (torch.OutOfMemoryError, _StopRecomputationError):  # The latter is how checkpointing ends early.
            raise
        except Exception as error:
            if isinstance(cause := getattr(error, "inner_exception", None), torch.OutOfMemoryError):
                raise cause from None
            self.failure = self.failure or first_words(error)
        # If the fault is the model's, this raises it again.
        return forward(block, *arguments, **options)


class _CompiledForward:
    def __init__(self, block: nn.Module, compiler: BlockCompiler) -> None:
        self._block, self._compiler = block, compiler
        self._weights = list(block.parameters())
        self._shapes: set[tuple[torch.Size, ...]] = set()

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        # Inductor's GPU kernels take a weight's alignment on trust, and ZeRO can leave one anywhere in a flat buffer.
        if not self._compiler.enabled or any(weight.data_ptr() % _ALIGNMENT_BYTES for weight in self._weights):
            return type(self._block).forward(self._block, *arguments, **options)
        return self._compiler.call(self._block, self._is_dynamic(arguments), arguments, options)

    def _is_dynamic(self, arguments: Sequence[Any]) -> bool:
        """Static shapes give faster kernels, but a graph for each shape."""
        if getattr(self._block, "dynamic_shapes", False) or len(self._shapes) > _MAX_STATIC_SHAPES:
            return True
        if any(isinstance(argument, Layout) and argument.is_ragged for argument in arguments):
            return True
        self._shapes.add(tuple(argument.shape for argument in arguments if isinstance(argument, Tensor)))
        return len(self._shapes) > _MAX_STATIC_SHAPES


class StochasticDepth(nn.Module):
    """Drops a residual branch for whole samples (Huang et al., 2016).

    Its probability is a tensor. timm's `DropPath` has a float, which would give each layer a graph of its own.
    """

    keep_probability: Tensor

    def __init__(self, drop_probability: float, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("keep_probability", torch.full((), 1 - drop_probability, device=device), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """(B, ...) to the same."""
        if not self.training:
            return x
        kept = torch.rand(x.shape[0], *[1] * (x.ndim - 1), device=x.device) < self.keep_probability
        return x * (kept / self.keep_probability).to(x.dtype)


def _use_stochastic_depth(block: nn.Module) -> None:
    for name, module in list(block.named_modules()):
        if type(module).__name__ == "DropPath" and module.drop_prob and module.scale_by_keep:
            replacement = StochasticDepth(module.drop_prob, next(iter(block.state_dict().values())).device)
            block.set_submodule(name, replacement.train(module.training))
