"""A worker process from its spec to its loop."""

import gc
import logging
from pathlib import Path

import msgspec
import torch

from mstar.deployment import Deployment, WorkerSpec
from mstar.distributed.kv_connector import KVConnector
from mstar.errors import StartupError
from mstar.graph import Checkpoint
from mstar.telemetry.logs import configure_logging, flush_logs
from mstar.transport import messages as wire
from mstar.transport.codec import Codec
from mstar.transport.cuda_ipc import CudaIpc
from mstar.transport.mailbox import Mailbox
from mstar.transport.messages import CONDUCTOR
from mstar.transport.mooncake import Mooncake
from mstar.transport.tensors import TensorConverter
from mstar.worker.loader import load_rank
from mstar.worker.loop import Worker
from mstar.worker.memory import choose_device

log = logging.getLogger(__name__)


@torch.inference_mode()
def run(spec_path: Path) -> None:
    spec = msgspec.msgpack.decode(spec_path.read_bytes(), type=WorkerSpec)
    configure_logging(spec.log_level, rank=spec.rank)
    converter = TensorConverter()
    codec = Codec(spec.rank, spec.segments, converter.to_host, converter.from_host, spec.epoch)
    mailbox = Mailbox(Path(spec.socket_folder), spec.rank, codec)

    def send(message: wire.Message) -> None:
        mailbox.post(CONDUCTOR, message)
        mailbox.flush()

    try:
        checkpoint = Checkpoint(Path(spec.checkpoint_folder), spec.random_weights)
        deployment = Deployment(spec.config, checkpoint, spec.role)
        connector = None
        on_network = spec.transport if spec.transport and spec.transport.protocol != "SHM" else None
        if network := spec.handoff_transport or on_network:
            index = deployment.placement.ranks.index(spec.rank)
            peers_restart = spec.role is not None or deployment.placement.has_replicas
            mooncake = Mooncake(network, index, peers_restart)
            if on_network:
                codec.use_mooncake(mooncake)
            if spec.role:
                ring_bytes = 0 if spec.role == "decode" else spec.config.handoff_mb << 20
                connector = KVConnector(mooncake, ring_bytes, mailbox, converter)
            send(wire.Progress(f"Mooncake serves {mooncake.protocol} as {mooncake.name}"))
        device, dtype = choose_device(spec.config, spec.rank)
        if spec.transport and spec.transport.protocol == "SHM" and device.type == "cuda":
            # Before loading, so that the caches are sized around its arena.
            torch.cuda.set_device(device)
            codec.use_device(CudaIpc(device, spec.config.device_of))
        # A restarted group must not find its predecessor's rendezvous.
        (folder := Path(spec.socket_folder, f"epoch-{spec.epoch}")).mkdir(exist_ok=True)
        loaded = load_rank(deployment, spec.rank, folder, lambda text: send(wire.Progress(text)))
    except Exception as error:
        expected = isinstance(error, StartupError | OSError)
        if not expected:
            log.exception("Loading failed")
        flush_logs()
        send(wire.StartupFailed(str(error) if expected else f"{type(error).__name__}: {error}"))
        # Staying until the conductor ends us lets it report the reason rather than a bare exit.
        mailbox.wait()
        return
    converter.attach(loaded.device)
    if spec.nvtx and loaded.device.type == "cuda":
        loaded.runner.mark = torch.cuda.nvtx.range
    elif spec.nvtx:
        send(wire.Progress("--enable-nvtx changes nothing on a CPU"))
    # Later collections then skip the long-lived objects, and so cannot stall a step.
    gc.collect()
    gc.freeze()
    capacity = {n: pool.max_length for n, pool in loaded.pools.items() if n in deployment.caches}
    sequences = [pool.total // pool.pages_for(pool.max_length) for pool in loaded.pools.values()]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    description = f"{name}, {str(dtype).removeprefix('torch.')}"
    most_sequences = min(sequences, default=None)
    send(wire.Ready(description, capacity, most_sequences, str(dtype), loaded.adapters.layers))
    Worker(spec.rank, mailbox, loaded, connector).serve(deployment.config.run_ahead)
