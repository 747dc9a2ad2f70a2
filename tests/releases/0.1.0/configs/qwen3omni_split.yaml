# Two workers on one H200. Under MPS the Talker's small steps run beside the Thinker's large ones.
model: qwen3_omni
max_seq_len: 32768
max_concurrent_requests: 128
mps: true
node_groups:
  - {node_names: [audio_encoder, vision_encoder, Thinker], ranks: [0]}
  - {node_names: [Talker, Code2Wav], ranks: [1]}
rank_devices: {1: 0}
# The workers' weights are too unlike for even shares of the memory. These take 25 and 10 GiB.
resources:
  thinker_kv: {max_num_pages: 16384}
  talker_kv: {max_num_pages: 32768}
