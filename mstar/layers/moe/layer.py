"""A mixture of SwiGLU experts behind a softmax router."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mstar.distributed.parallel import current_parallel
from mstar.errors import StartupError
from mstar.layers.linear import Linear
from mstar.layers.moe.ops import NO_EXPERT, route
from mstar.layers.quantization.base import LinearBase, Projection

# cuBLAS takes a much slower kernel when a GEMM's width is not aligned.
_ALIGNMENT = 8


class _Router(Linear):
    role = "router"


class _SharingRouter(_Router):
    """A router, followed by a copy of the shared expert's gate for each of that expert's parts."""

    def __init__(self, width: int, experts: int, parts: int) -> None:
        super().__init__(width, -(-(experts + parts) // _ALIGNMENT) * _ALIGNMENT)
        self._experts, self._used = experts, experts + parts

    def projections(self, path: str) -> Iterator[Projection]:
        experts, width = self._experts, self._shape[1]
        yield Projection(path, (experts, width), place=(slice(experts),))
        name = f"{path.removesuffix('gate')}shared_expert_gate"
        yield Projection(name, (1, width), place=(slice(experts, experts + 1),))

    def after_load(self) -> None:
        self.weight[self._experts + 1 :] = self.weight[self._experts]

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[:, : self._used]


class MixtureOfExperts(LinearBase):
    """Each token runs its `top_k` likeliest experts, which are `inner` channels wide.

    The tensor-parallel ranks divide every expert's channels, or with `parallel: ep` the experts.
    All of them see every token and route it alike, so one sum joins their parts either way.

    Every token also runs a shared expert of `shared` channels, behind a sigmoid gate. A SwiGLU is a
    sum over its channels, so that one is held as further experts and costs no launch of its own.
    They follow the last routed expert, so with `parallel: ep` only the last rank holds them.
    """

    role = "experts"

    def __init__(
        self,
        width: int,
        inner: int,
        experts: int,
        top_k: int,
        renormalise: bool = False,
        shared: int = 0,
    ) -> None:
        super().__init__()
        parallel = current_parallel()
        # The tensor-parallel group is the only one that `ep_group` can name.
        self._group, self._settings = parallel.tensor, parallel.experts
        self._experts, self._inner, self._width = experts, inner, width
        self._top_k, self._renormalise = top_k, renormalise
        if not 1 <= top_k <= experts:
            raise StartupError(f"a token cannot choose {top_k} of {experts} experts")
        if shared % inner:
            raise StartupError(f"a shared expert needs a multiple of {inner} channels")
        self._shared = parts = shared // inner
        self._own, self._channels = range(experts), range(inner)
        if self._settings.parallel == "ep":
            self._own = self._share(experts, "experts", "tp")
        else:
            self._channels = self._share(inner, "channels per expert", "ep")
        self.gate = _SharingRouter(width, experts, parts) if parts else _Router(width, experts)
        self._holds_shared = self._own.stop == experts
        held, channels = len(self._own) + parts * self._holds_shared, len(self._channels)
        self.method.create_weights(
            self, gate_up=(held, 2 * channels, width), down=(held, width, channels)
        )
        # Per routed expert of the layer, the tokens sent to it. `ExpertLayers` reads and clears it.
        self.load = torch.zeros(experts, dtype=torch.int64)
        # False for the tokens that pad this forward. `ExpertLayers` sets it where it is needed.
        self.real_tokens: Tensor | None = None

    def _share(self, units: int, what: str, other_mode: str) -> range:
        if units % self._group.size:
            raise StartupError(
                f"{units} {what} cannot be divided among {self._group.size} ranks; choose a "
                f"tp_size that divides {units}, or set 'parallel: {other_mode}' in ep_config"
            )
        return self._group.partition(units, what)

    def projections(self, path: str) -> Iterator[Projection]:
        for expert in range(self._experts):
            for part in self._of_expert(f"{path}.experts.{expert}", expert - self._own.start, 1):
                yield part if expert in self._own else part._replace(place=None)
        if self._shared:
            parts = slice(len(self._own), None)
            for part in self._of_expert(f"{path}.shared_expert", parts, self._shared):
                yield part if self._holds_shared else part._replace(place=None)

    def _of_expert(self, name: str, held: int | slice, parts: int) -> Iterator[Projection]:
        shape, start = (parts * self._inner, self._width), parts * self._channels.start
        gate, up = slice(len(self._channels)), slice(len(self._channels), None)
        yield Projection(f"{name}.gate_proj", shape, 0, start, (held, gate), "gate_up")
        yield Projection(f"{name}.up_proj", shape, 0, start, (held, up), "gate_up")
        yield Projection(f"{name}.down_proj", shape[::-1], 1, start, (held,), "down")

    def forward(self, x: Tensor) -> Tensor:
        wanted = self.real_tokens if self._settings.mask_padding else None
        routes = route(self.gate(x), self._top_k, self._renormalise, wanted, self._shared)
        if self._settings.debug_check_routing:
            differs = self._of_real_tokens(
                self._group.gather(routes.experts[None]) != routes.experts
            )
            torch._assert_async(~differs.any(), "the ranks routed a token to different experts")
        if self._settings.log_expert_load_every:
            chosen = routes.experts[:, : self._top_k]
            counted = self._of_real_tokens(chosen != NO_EXPERT)
            self.load.index_add_(0, chosen.clamp(min=0).flatten(), counted.flatten().long())
        total = self._experts + self._shared
        own = self.method.apply_experts(self, x, routes, self._own.start, total)
        return self._group.all_reduce(own)

    def _of_real_tokens(self, flags: Tensor) -> Tensor:
        """Clears the padding's part of [..., tokens, top_k]."""
        return flags if self.real_tokens is None else flags & self.real_tokens[:, None]
