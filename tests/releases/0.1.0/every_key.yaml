# Between them, these configs set every key of the config page.
model: smolvlm
weights: tiny
device: cpu
dtype: float32
max_seq_len: 1024
max_concurrent_requests: 4
max_queued_requests: 16
max_batch_tokens: 256
cuda_graphs: true
run_ahead: true
compile_level: 1
node_groups:
  - {node_names: [LLM], ranks: [0], tp_size: 1, sp_size: 1, quantization: fp8, graph_walks: [prefill, decode]}
  - {node_names: [vit_encoder], ranks: [0]}
rank_devices: {0: 0}
gpu_memory_fraction: 0.5
mps: false
dist_timeout_s: 60
heartbeat_timeout_s: 300
step_timeout_s: 600
tp_allreduce: symm_oneshot
tp_allreduce_max_kb: 256
tp_async_sched: [LLM]
speculation_mixes_walks: {LLM: true}
fetch_media: false
private_media_hosts: [files.internal]
handoff_mb: 64
max_call_input_mb: 64
ws_per_message_deflate: false
warmup_requests:
  - {text: "Hello. ", repeat: 2, output_modalities: [text], model_kwargs: {max_output_tokens: 2}}
resources:
  kv_cache:
    max_num_pages: 128
    page_size: 16
    max_seq_len: 1024
    cpu_offload_pages: 16
    prefix_cache: true
    prefix_cache_salt: salt
    prefix_cache_tp: false
  attn: {backend: auto, flashinfer_backend: fa2, decode_tensor_cores: false}
  vit_attn: {max_segments_per_request: 32, max_tokens_per_request: 65536}
knobs:
  gc_gen0_threshold: 50000
  step_thread_core: false
  pre_plan: true
  device_loopback: true
  sampler_ingraph_scatter: true
  sampler_slots: true
  ingraph_decode_rope: true
  kv_chain_lazy_steps: true
  kv_plan_cache: true
  kv_pinned_indptrs: true
---
model: nemotron_duplex
weights: tiny
device: cpu
max_concurrent_requests: 2
model_kwargs: {max_session_s: 4}
client_streams: {audio_in: {max_items: 40}}
node_groups:
  - {node_names: [conformer_encoder], ranks: [0], graph_walks: [encode]}
  - {node_names: [nano_llm], ranks: [0], graph_walks: [prefill_text, decode]}
  - {node_names: [eartts_talker], ranks: [0], graph_walks: [talker_decode]}
  - {node_names: [audio_codec], ranks: [0], graph_walks: [codec_chunk]}
resources:
  encoder_state: {max_num_slots: 2}
  recurrent_state: {max_num_slots: 2}
  text_state: {max_num_slots: 2}
  talker_state: {max_num_slots: 2}
  codec_state: {max_num_slots: 2}
  kv_cache: {page_size: 16}
  talker_kv: {page_size: 16}
  attn: {backend: dense}
  talker_attn: {backend: dense}
---
model: qwen3_moe
node_groups:
  - node_names: [LLM]
    ranks: [0, 1]
    tp_size: 2
    ep_config: {parallel: ep, ep_group: tp, debug_check_routing: true, log_expert_load_every: 5, mask_padding: true}
