# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of V-JEPA 2-AC ViT-g.
VJepa2AC:
  random:
    config.json: &config
      model_type: vjepa2_ac
      crop_size: 256
      patch_size: 16
      tubelet_size: 2
      frames_per_clip: 64
      in_chans: 3
      hidden_size: 1408
      num_hidden_layers: 40
      num_attention_heads: 22
      mlp_ratio: 4.363636363636363
      hidden_act: gelu
      qkv_bias: true
      layer_norm_eps: 1.0e-06
      pred_hidden_size: 1024
      pred_num_hidden_layers: 24
      pred_num_attention_heads: 16
      pred_mlp_ratio: 4.0
      pred_num_mask_tokens: 10
      use_extrinsics: false

  tiny:
    config.json:
      <<: *config
      crop_size: 32
      patch_size: 8
      hidden_size: 48
      num_hidden_layers: 2
      num_attention_heads: 3
      mlp_ratio: 2.0
      pred_hidden_size: 128
      pred_num_hidden_layers: 2
      pred_num_attention_heads: 2
      pred_mlp_ratio: 1.0
