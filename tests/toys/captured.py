"""One walk for each kind of capture, and some that cannot be captured."""

import torch

from mstar import graph
from mstar.layers import Capture, Rotary, Step

HEADS, HEAD_DIM, FLOW_TOKENS = 2, 64, 3
WIDTH = HEADS * HEAD_DIM


def heads(x):
    x = x.reshape(-1, HEADS, HEAD_DIM)
    return x, x.cos(), x.sin()


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rotary = Rotary(HEAD_DIM, {"rope_theta": 100})
        self.calls_of_late = 0

    def captures(self):
        token, tokens = torch.zeros(WIDTH), torch.zeros(FLOW_TOKENS, WIDTH)
        return [
            Capture(self._attend, (token,), state=("kv", "context")),
            Capture(self._prefill, (token,), state=("kv",), packed=True),
            Capture(self._flow, (tokens,), state=("kv",), tokens=FLOW_TOKENS),
            Capture(self._encode, (tokens,), state=("context",), tokens=FLOW_TOKENS),
            Capture(self._accumulate, (token,), state=("total",)),
            *(Capture(f, (token,)) for f in (self._waits, self._peeks, self._sums, self._late)),
        ]

    def run(self, batch):
        """`x` holds one value, or packed tokens, for each row."""
        function = getattr(self, batch["function"][0])
        if function == self._prefill:
            return batch.replay(function, torch.cat(batch["x"])).split(list(map(len, batch["x"])))
        outputs = batch.replay(function, batch.stack("x"))
        return Step(*outputs) if isinstance(outputs, tuple) else outputs

    def _prefill(self, batch, x):
        attention = batch.attention("attn")
        for layer in range(2):
            x = x + attention(layer, *heads(x), self.rotary(attention.positions))
        return x

    def _attend(self, batch, x):
        x = self._prefill(batch, x)
        return x + batch.attention("cross").read(0, heads(x)[0])

    def _flow(self, batch, x):
        return self._prefill(batch, x.flatten(0, 1)).view_as(x)

    def _encode(self, batch, x):
        encoded = batch.ragged("encoder", [FLOW_TOKENS] * len(batch))(*heads(x))
        batch.attention("cross").write(0, *heads(encoded)[1:])
        return encoded.view_as(x)

    def _accumulate(self, batch, x):
        total = batch.read_slots("total") + x
        batch.write_slots("total", total)
        return total, -total

    def _waits(self, batch, x):
        return x * 2 if x.abs().max().item() < 100 else x

    def _peeks(self, batch, x):
        return x + batch.steps[0]

    def _sums(self, batch, x):
        return x.T

    def _late(self, batch, x):
        """It passes its warm-up and its rehearsal, and fails with the capture open."""
        self.calls_of_late += 1
        if self.calls_of_late == 3:
            raise RuntimeError("not now")
        return x + 1


class Captured(graph.Model):
    def declare(self):
        shape = {"kv_heads": HEADS, "head_dim": HEAD_DIM, "max_seq_len": 64}
        caches = {
            "attn": graph.PagedCache(name="kv", layers=2, **shape),
            "cross": graph.ContextCache(name="context", layers=1, **shape),
            "encoder": None,
        }
        resources = [
            graph.Attention(name=name, heads=HEADS, head_dim=HEAD_DIM, cache=cache)
            for name, cache in caches.items()
        ]
        resources.append(graph.StateSlots(name="total", shape=(WIDTH,)))
        self.node = graph.Node("node", lambda _: Network(), resources)
        self.node.walk("run")
