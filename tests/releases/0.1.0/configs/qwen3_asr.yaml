model: qwen3_asr
node_groups:
  - {node_names: [audio_encoder, LLM], ranks: [0]}
