import argparse
import logging

import pytest

from mstar.config.placement import NodeTraits, Placement
from mstar.engine import Engine, Transport, parse_config
from mstar.engine.workers import transports
from mstar.errors import ConfigError, StartupError
from mstar.launch import add_engine_flags, resolve_launch
from tests.conftest import ROOT

ONE = [{"ranks": [0]}]
REPLICAS = [{"ranks": [0, 1]}]
TP_GROUP = [{"ranks": [0, 1], "tp_size": 2}]
SPLIT = [{"ranks": [0], "graph_walks": ["prefill"]}, {"ranks": [1], "graph_walks": ["decode"]}]


@pytest.fixture(autouse=True)
def no_rdma_device(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(transports, "RDMA_DEVICES", tmp_path)
    caplog.set_level(logging.INFO, "mstar")


def config_of(groups):
    groups = [{"node_names": ["LLM"]} | group for group in groups]
    return parse_config({"model": "llama", "weights": "tiny", "node_groups": groups})


def chosen(groups, *settings):
    traits = {"LLM": NodeTraits(["prefill", "decode"], parallel=["tp"])}
    return transports.choose_transport(Transport(*settings), Placement(config_of(groups), traits))


def parsed(*flags, takes_model=True):
    parser = argparse.ArgumentParser()
    add_engine_flags(parser, takes_model=takes_model)
    return resolve_launch(parser.parse_args(["--config", f"{ROOT}/configs/llama.yaml", *flags]))


def test_the_defaults_differ_by_command():
    assert parsed().transport == Transport("SHM")
    assert parsed(takes_model=False).transport == Transport("RDMA")


def test_the_flags_make_the_transport():
    flags = "--tensor-comm-protocol tcp --mooncake-port 9000 --tcp-transfer-device lo"
    transport = parsed(*flags.split()).transport
    assert transport == Transport("TCP", 9000, "lo")


def test_bad_values_say_what_to_change():
    with pytest.raises(ConfigError, match="from 1024 to 32000"):
        parsed("--mooncake-port", "80")
    with pytest.raises(ConfigError, match="UDP"):
        Transport("UDP")
    with pytest.raises(StartupError, match=r"'absent0' is no interface.* lo"):
        chosen(SPLIT, "TCP", None, "absent0")


@pytest.mark.parametrize("groups", [ONE, REPLICAS], ids=["one worker", "replicas"])
def test_workers_that_never_meet_need_no_transport(groups, caplog):
    assert chosen(groups, "RDMA", 9000) is None
    assert "No effect from --tensor-comm-protocol RDMA, --mooncake-port" in caplog.text


@pytest.mark.parametrize("groups", [SPLIT, TP_GROUP], ids=["split", "tp"])
async def test_rdma_without_a_device_stops_start_up(groups):
    with pytest.raises(StartupError, match=r"no RDMA device.*SHM, or TCP"):
        await Engine(config_of(groups), transport=Transport("RDMA")).start()


def test_a_flag_of_another_protocol_is_reported(caplog, tmp_path):
    assert chosen(SPLIT, "SHM") == Transport()
    assert caplog.text == ""
    chosen(SPLIT, "SHM", 9000, "lo")
    assert "No effect from --mooncake-port, --tcp-transfer-device" in caplog.text
    (tmp_path / "mlx5_0").mkdir()
    assert chosen(SPLIT, "RDMA", 9000, "lo") == Transport("RDMA", 9000)
    assert "No effect from --tcp-transfer-device" in caplog.text
    assert "on ports from 9000 to 9031" in caplog.text
