# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of SmolVLM-256M.
SmolVLM:
  random:
    config.json:
      model_type: idefics3
      architectures: [Idefics3ForConditionalGeneration]
      text_config:
        vocab_size: 49280
        hidden_size: 576
        intermediate_size: 1536
        num_hidden_layers: 30
        num_attention_heads: 9
        num_key_value_heads: 3
        max_position_embeddings: 8192
        rms_norm_eps: 1.0e-05
        rope_theta: 100000
        tie_word_embeddings: true
      vision_config:
        hidden_size: 768
        intermediate_size: 3072
        num_hidden_layers: 12
        num_attention_heads: 12
        image_size: 512
        patch_size: 16
        hidden_act: gelu_pytorch_tanh
        layer_norm_eps: 1.0e-06
      scale_factor: 4
      image_token_id: 49278
      eos_token_id: 49279
    preprocessor_config.json: &preprocessor_config
      image_mean: [0.5, 0.5, 0.5]
      image_std: [0.5, 0.5, 0.5]
      do_rescale: true
      rescale_factor: 0.00392156862745098
      do_normalize: true
      size:
        longest_edge: 2048
      max_image_size:
        longest_edge: 512
      do_resize: true
      do_image_splitting: true
      resample: 1
    toy_tokenizer:
      vocab_size: 49280
      special_tokens: &special_tokens [
        <global-img>, <fake_token_around_image>, <image>, <end_of_utterance>,
      ]

  tiny:
    config.json:
      model_type: idefics3
      architectures: [Idefics3ForConditionalGeneration]
      text_config:
        vocab_size: 512
        hidden_size: 96
        intermediate_size: 160
        num_hidden_layers: 2
        num_attention_heads: 4
        num_key_value_heads: 2
        head_dim: 64
        max_position_embeddings: 4096
      vision_config:
        hidden_size: 128
        intermediate_size: 96
        num_hidden_layers: 2
        num_attention_heads: 2
        image_size: 64
        patch_size: 8
        hidden_act: gelu_pytorch_tanh
        layer_norm_eps: 1.0e-06
      scale_factor: 4
      image_token_id: 510
      eos_token_id: 511
    preprocessor_config.json:
      <<: *preprocessor_config
      size:
        longest_edge: 256
      max_image_size:
        longest_edge: 64
    toy_tokenizer:
      vocab_size: 512
      special_tokens: *special_tokens
