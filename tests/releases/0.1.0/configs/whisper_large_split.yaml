# Two workers on one GPU. Under MPS the decoder's small steps run beside the encoder's large ones.
model: whisper_large
model_kwargs: {parallel_windows: 32}
mps: true
node_groups:
  - {node_names: [decoder], ranks: [0]}
  - {node_names: [audio_encoder], ranks: [1]}
rank_devices: {1: 0}
