# Everything in one worker. The weights take 66 GiB, so it wants a card of well over 80 GB.
model: qwen3_omni
max_seq_len: 32768
node_groups:
  - {node_names: [audio_encoder, vision_encoder, Thinker, Talker, Code2Wav], ranks: [0]}
