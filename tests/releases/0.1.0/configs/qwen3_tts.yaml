model: qwen3_tts
node_groups:
  - {node_names: [Talker, Codec], ranks: [0]}
