# Two workers on one GPU. Under MPS the talker's small steps run beside the codec's large ones.
model: qwen3_tts
mps: true
node_groups:
  - {node_names: [Talker], ranks: [0]}
  - {node_names: [Codec], ranks: [1]}
rank_devices: {1: 0}
