"""A mixture of SwiGLU experts behind a softmax router."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from mstar.distributed.parallel import current_parallel
from mstar.errors import StartupError
from mstar.layers.linear import Linear
from mstar.layers.loading.shard import Shard
from mstar.layers.moe.ops import route, run_experts
from mstar.layers.moe.routes import NO_EXPERT, HeldExperts
from mstar.layers.quantization import fp8

# cuBLAS takes a much slower kernel when a product's width is not aligned.
_ALIGNMENT = 8


class _Router(Linear):
    def quantize_fp8(self) -> bool:
        """It is small, and a slight error in it changes which experts run."""
        return False


class _SharingRouter(_Router):
    """A router, followed by a copy of the shared expert's gate for each of that expert's parts."""

    def __init__(self, width: int, experts: int, parts: int) -> None:
        super().__init__(width, -(-(experts + parts) // _ALIGNMENT) * _ALIGNMENT)
        self._experts, self._used = experts, experts + parts

    def shards(self, path: str) -> Iterator[tuple[str, Shard]]:
        router, gate = self.weight[: self._experts], self.weight[self._experts, None]
        yield f"{path}.weight", Shard(router, tuple(router.shape))
        yield (
            f"{path.removesuffix('gate')}shared_expert_gate.weight",
            Shard(gate, (1, gate.numel())),
        )

    def after_load(self) -> None:
        self.weight[self._experts + 1 :] = self.weight[self._experts]
        super().after_load()

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[:, : self._used]


class MixtureOfExperts(nn.Module):
    """Each token runs its `top_k` likeliest experts, which are `inner` channels wide.

    The tensor-parallel ranks divide every expert's channels, or with `parallel: ep` the experts.
    All of them see every token and route it alike, so one sum joins their parts either way.

    Every token also runs a shared expert of `shared` channels, behind a sigmoid gate. A SwiGLU is a
    sum over its channels, so that one is held as further experts and costs no launch of its own.
    """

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
        self._experts, self._inner = experts, inner
        self._top_k, self._renormalise = top_k, renormalise
        if not 1 <= top_k <= experts:
            raise StartupError(f"a token cannot choose {top_k} of {experts} experts")
        if shared % inner or (shared and self._settings.parallel == "ep"):
            raise StartupError(
                f"a shared expert needs a multiple of {inner} channels, and 'parallel: tp'"
            )
        self._shared = parts = shared // inner
        self._own, self._channels = range(experts), range(inner)
        if self._settings.parallel == "ep":
            self._own = self._share(experts, "experts", "tp")
        else:
            self._channels = self._share(inner, "channels per expert", "ep")
        self.gate = _SharingRouter(width, experts, parts) if parts else _Router(width, experts)
        held, channels = len(self._own) + parts, len(self._channels)
        self.gate_up = nn.Parameter(torch.empty(held, 2 * channels, width), requires_grad=False)
        self.down = nn.Parameter(torch.empty(held, width, channels), requires_grad=False)
        # Takes the place of those two on a GPU, under `quantization: fp8`.
        self.packed: nn.ModuleList | None = None
        # This rank's part of the shared expert's three matrices, while they load.
        self._unsplit = torch.empty(3, parts * channels, width)
        # Per expert of the whole layer, the tokens sent to it. `ExpertLayers` reads and clears it.
        self.load = torch.zeros(experts + parts, dtype=torch.int64)
        # False for the tokens that pad this forward. `ExpertLayers` sets it where it is needed.
        self.real_tokens: Tensor | None = None

    def _share(self, units: int, what: str, other_mode: str) -> range:
        if units % self._group.size:
            raise StartupError(
                f"{units} {what} cannot be divided among {self._group.size} ranks; choose a "
                f"tp_size that divides {units}, or set 'parallel: {other_mode}' in ep_config"
            )
        return self._group.partition(units, what)

    def shards(self, path: str) -> Iterator[tuple[str, Shard | None]]:
        width, start = self.down.shape[1], self._channels.start
        for expert in range(self._experts):
            shards: list[Shard | None] = [None] * 3
            if expert in self._own:
                own = expert - self._own.start
                gate, up = self.gate_up[own].chunk(2)
                shards = [
                    Shard(gate, (self._inner, width), 0, start),
                    Shard(up, (self._inner, width), 0, start),
                    Shard(self.down[own], (width, self._inner), 1, start),
                ]
            for part, shard in zip(("gate", "up", "down"), shards, strict=True):
                yield f"{path}.experts.{expert}.{part}_proj.weight", shard
        if self._shared:
            gate, up, down = self._unsplit
            whole, first = self._shared * self._inner, self._shared * start
            yield f"{path}.shared_expert.gate_proj.weight", Shard(gate, (whole, width), 0, first)
            yield f"{path}.shared_expert.up_proj.weight", Shard(up, (whole, width), 0, first)
            yield f"{path}.shared_expert.down_proj.weight", Shard(down.T, (width, whole), 1, first)

    def after_load(self) -> None:
        if self._shared:
            gate, up, down = self._unsplit.unflatten(1, (self._shared, -1))
            self.gate_up[self._experts :] = torch.cat([gate, up], dim=1)
            self.down[self._experts :] = down.mT
        del self._unsplit

    def quantize_fp8(self) -> bool:
        if self.packed is not None:
            return True
        matrices = self.gate_up.data, self.down.data
        if not all(map(fp8.can_quantize, matrices)):
            return False
        if self.down.is_cpu:
            for matrix in matrices:
                matrix.copy_(fp8.rounded(matrix))
        else:
            self.packed = nn.ModuleList(map(fp8.QuantizedWeight, matrices))
            del self.gate_up, self.down
        return True

    def forward(self, x: Tensor) -> Tensor:
        wanted = self.real_tokens if self._settings.mask_padding else None
        routes = route(self.gate(x), self._top_k, self._renormalise, wanted, self._shared)
        if self._settings.debug_check_routing:
            differs = self._of_real_tokens(
                self._group.gather(routes.experts[None]) != routes.experts
            )
            torch._assert_async(~differs.any(), "the ranks routed a token to different experts")
        if self._settings.log_expert_load_every:
            counted = self._of_real_tokens(routes.experts != NO_EXPERT)
            self.load.index_add_(0, routes.experts.clamp(min=0).flatten(), counted.flatten().long())
        gate_up, down = cast(Any, self.packed) or (self.gate_up, self.down)
        held = HeldExperts(gate_up, down, self._own.start, len(self.load))
        return self._group.all_reduce(run_experts(x, routes, held))

    def _of_real_tokens(self, flags: Tensor) -> Tensor:
        """Clears the padding's part of [..., tokens, top_k]."""
        return flags if self.real_tokens is None else flags & self.real_tokens[:, None]
