"""Every name that the serving specification gives exists, with its default."""

import argparse
import re

import pytest

from mstar.cli import serve
from mstar.config import schema
from mstar.telemetry.store import DEFINITIONS
from tests.conftest import ROOT

# None is "off", or a default that is worked out at start-up.
FLAGS = {
    "--host": "0.0.0.0",
    "--port": 8000,
    "--timeout": 600,
    "--log-level": "INFO",
    "--rust-frontend": "standalone",
    **dict.fromkeys(["--log-stats", "--enable-metrics", "--enable-nvtx"], False),
    **dict.fromkeys(["--api-key", "--gpus", "-O", "--compile-level", "--config", "--cache-dir"]),
    **dict.fromkeys(["--socket-path-prefix", "--upload-dir", "--log-stats-file"]),
    **dict.fromkeys(["--mooncake-port", "--tcp-transfer-device"]),
}
KEYS = {
    schema.EngineConfig: """model max_seq_len node_groups resources max_concurrent_requests
        gpu_memory_fraction mps max_call_input_mb client_streams model_kwargs rank_devices
        ws_per_message_deflate speculation_mixes_walks warmup_requests dist_timeout_s tp_allreduce
        tp_allreduce_max_kb tp_async_sched knobs""",
    schema.NodeGroup: "node_names ranks graph_walks tp_size ep_config",
    schema.ExpertSettings: """parallel ep_group debug_check_routing log_expert_load_every
        mask_padding""",
    schema.StreamSettings: "max_items",
    schema.CacheSettings: """max_num_pages page_size max_seq_len cpu_offload_pages prefix_cache
        prefix_cache_salt prefix_cache_tp""",
    schema.AttentionSettings: """flashinfer_backend backend decode_tensor_cores
        max_segments_per_request max_tokens_per_request""",
    schema.Knobs: """device_loopback sampler_ingraph_scatter sampler_slots ingraph_decode_rope
        kv_chain_lazy_steps kv_plan_cache kv_pinned_indptrs gc_gen0_threshold pre_plan
        step_thread_core""",
}
METRICS = """
    counter requests_total output_modalities outcome
    gauge requests_in_flight
    histogram e2e_request_latency_seconds output_modalities
    histogram time_to_first_output_seconds output_modalities
    counter http_refusals_total route status
    counter ignored_hints_total field
    histogram request_queue_seconds output_modalities
    gauge conductor_requests state
    gauge component_in_flight component
    gauge conductor_status_age_seconds
    counter replica_restarts_total
    gauge workers_down
    gauge kv_pages_used component resource
    gauge kv_pages_total component resource
    gauge kv_pages_cached component resource
    histogram step_seconds component graph_walk
    histogram batch_size component graph_walk
    counter prefix_cache_query_tokens_total component
    counter prefix_cache_hit_tokens_total component
    gauge component_pending_steps component
    counter transfer_bytes_total src dst transport
    counter transfers_total src dst transport
    histogram transfer_seconds src dst transport
    histogram request_preprocess_seconds output_modalities
    histogram request_engine_seconds output_modalities
    histogram request_delivery_seconds output_modalities
    counter output_chunks_total modality
    counter output_bytes_total modality
    counter output_audio_seconds_total
    histogram time_to_first_chunk_seconds modality
    histogram data_worker_preprocess_seconds input_modalities
    counter data_worker_preprocess_failures_total input_modalities
    histogram upload_size_bytes modality
    gauge data_worker_queue_depth
"""


@pytest.mark.parametrize(("takes_model", "protocol"), [(True, "SHM"), (False, "RDMA")])
def test_both_commands_have_every_flag(takes_model, protocol):
    parser = argparse.ArgumentParser()
    serve.add_flags(parser, takes_model=takes_model)
    values = vars(parser.parse_args([] if takes_model else ["--config", "a.yaml"]))
    found = {flag: values.get(a.dest) for a in parser._actions for flag in a.option_strings}
    expected = FLAGS | {"--tensor-comm-protocol": protocol, "--config": values["config"]}
    assert {flag: found[flag] for flag in expected} == expected


def test_every_config_key_exists():
    for struct, names in KEYS.items():
        assert set(names.split()) <= set(struct.__struct_fields__)


def test_every_metric_family_has_its_type_and_labels_and_is_documented():
    listed = [line.split() for line in METRICS.strip().splitlines()]
    assert sorted(listed) == sorted([f.kind, name, *f.labels] for name, f in DEFINITIONS.items())
    page = (ROOT / "docs/reference/metrics.md").read_text()
    assert set(re.findall(r"`mstar_(\w+)`", page)) == set(DEFINITIONS)
