# Two GPUs each hold half of the Thinker's experts whole, and half of its attention. A third speaks.
model: qwen3_omni
max_seq_len: 32768
node_groups:
  - node_names: [Thinker]
    ranks: [0, 1]
    tp_size: 2
    ep_config: {parallel: ep}
  - {node_names: [audio_encoder, vision_encoder], ranks: [0]}
  - {node_names: [Talker, Code2Wav], ranks: [2]}
resources:
  thinker_kv: {prefix_cache_tp: true}
