# One GPU reads and writes, and the other speaks.
model: qwen3_omni
max_seq_len: 32768
node_groups:
  - {node_names: [audio_encoder, vision_encoder, Thinker], ranks: [0]}
  - {node_names: [Talker, Code2Wav], ranks: [1]}
