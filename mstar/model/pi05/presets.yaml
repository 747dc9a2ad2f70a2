# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of Pi0.5, which are the defaults in config.py.
Pi05:
  random:
    config.json:
      type: pi05
    toy_tokenizer:
      vocab_size: 512
      special_tokens: [<bos>, <eos>]

  tiny:
    config.json:
      type: pi05
      vlm_config:
        text_config:
          hidden_size: 96
          intermediate_size: 160
          vocab_size: 512
          num_hidden_layers: 2
          num_attention_heads: 4
          head_dim: 64
        vision_config:
          hidden_size: 48
          intermediate_size: 80
          num_hidden_layers: 2
          num_attention_heads: 2
          image_size: 56
          patch_size: 14
          hidden_act: gelu_pytorch_tanh
          layer_norm_eps: 1.0e-06
      dit_config:
        hidden_size: 64
        intermediate_size: 192
        num_hidden_layers: 2
        num_attention_heads: 4
        head_dim: 64
    toy_tokenizer:
      vocab_size: 512
      special_tokens: [<bos>, <eos>]
