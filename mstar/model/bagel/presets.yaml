# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of BAGEL-7B-MoT.
Bagel:
  random:
    config.json: &config
      model_type: bagel
      architectures: [BagelForConditionalGeneration]
      vae_config:
        ch: 128
        ch_mult: [1, 2, 4, 4]
        num_res_blocks: 2
        z_channels: 16
        scale_factor: 0.3611
        shift_factor: 0.1159
      latent_patch_size: 2
      vit_max_num_patch_per_side: 70
      interpolate_pos: false
      latent_table_side: 64
      llm_config: &llm_config
        model_type: qwen2
        vocab_size: 152064
        hidden_size: 3584
        intermediate_size: 18944
        num_hidden_layers: 28
        num_attention_heads: 28
        num_key_value_heads: 4
        max_position_embeddings: 32768
        rope_theta: 1000000.0
        eos_token_id: 152063
    llm_config.json: *llm_config
    vit_config.json:
      hidden_size: 1152
      intermediate_size: 4304
      num_hidden_layers: 27
      num_attention_heads: 16
      image_size: 980
      patch_size: 14
      hidden_act: gelu_pytorch_tanh
      layer_norm_eps: 1.0e-06
    toy_tokenizer:
      vocab_size: 152064
      special_tokens: &special_tokens [
        <|image_pad|>, <|vision_pad|>, <|vision_start|>, <|vision_end|>, <|im_start|>, <|im_end|>,
      ]

  tiny:
    config.json:
      <<: *config
      vae_config:
        ch: 32
        ch_mult: [1, 1, 2, 2]
        num_res_blocks: 1
        z_channels: 16
        scale_factor: 0.3611
        shift_factor: 0.1159
      vit_max_num_patch_per_side: 6
      latent_table_side: 6
      llm_config: &llm_config_2
        model_type: qwen2
        vocab_size: 512
        hidden_size: 96
        intermediate_size: 160
        num_hidden_layers: 2
        num_attention_heads: 4
        num_key_value_heads: 2
        head_dim: 64
        max_position_embeddings: 4096
        rope_theta: 1000000.0
        eos_token_id: 511
    llm_config.json: *llm_config_2
    vit_config.json:
      hidden_size: 48
      intermediate_size: 80
      num_hidden_layers: 3
      num_attention_heads: 2
      image_size: 84
      patch_size: 14
      hidden_act: gelu_pytorch_tanh
      layer_norm_eps: 1.0e-06
    toy_tokenizer:
      vocab_size: 512
      special_tokens: *special_tokens
