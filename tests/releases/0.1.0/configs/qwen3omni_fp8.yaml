# One 80 GB card. The Thinker takes 57 GiB while it loads, and 30 once it is rounded.
model: qwen3_omni
max_seq_len: 32768
max_concurrent_requests: 64
mps: true
node_groups:
  - {node_names: [Thinker], ranks: [0], quantization: fp8}
  - {node_names: [audio_encoder, vision_encoder], ranks: [0]}
  - {node_names: [Talker, Code2Wav], ranks: [1]}
rank_devices: {1: 0}
resources:
  # Sized here, since the Talker's worker measures the card while the Thinker still loads.
  thinker_kv: {max_num_pages: 12288}
  talker_kv: {max_num_pages: 8192}
