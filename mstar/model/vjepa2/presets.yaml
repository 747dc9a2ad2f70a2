# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of V-JEPA 2 ViT-L.
VJepa2:
  random:
    config.json: &config
      model_type: vjepa2
      crop_size: 256
      patch_size: 16
      tubelet_size: 2
      frames_per_clip: 64
      in_chans: 3
      hidden_size: 1024
      num_hidden_layers: 24
      num_attention_heads: 16
      mlp_ratio: 4.0
      hidden_act: gelu
      qkv_bias: true
      layer_norm_eps: 1.0e-06
      pred_hidden_size: 384
      pred_num_hidden_layers: 12
      pred_num_attention_heads: 12
      pred_mlp_ratio: 4.0
      pred_num_mask_tokens: 10
    video_preprocessor_config.json: &video_preprocessor_config
      image_mean: [0.485, 0.456, 0.406]
      image_std: [0.229, 0.224, 0.225]
      do_rescale: true
      rescale_factor: 0.00392156862745098
      do_normalize: true
      crop_size: null
      do_resize: true
      do_center_crop: true
      resample: 2

  tiny:
    config.json:
      <<: *config
      crop_size: 32
      patch_size: 8
      frames_per_clip: 8
      hidden_size: 48
      num_hidden_layers: 2
      num_attention_heads: 3
      mlp_ratio: 2.0
      pred_hidden_size: 128
      pred_num_hidden_layers: 2
      pred_num_attention_heads: 2
      pred_mlp_ratio: 1.0
    video_preprocessor_config.json: *video_preprocessor_config
