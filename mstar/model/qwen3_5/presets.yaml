# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of Qwen3.5-0.8B.
Qwen35:
  random: &random
    config.json: &random_config
      model_type: qwen3_5
      architectures: [Qwen3_5ForConditionalGeneration]
      text_config: &text_config
        model_type: qwen3_5_text
        vocab_size: 248320
        hidden_size: 1024
        intermediate_size: 3584
        num_hidden_layers: 24
        num_attention_heads: 8
        num_key_value_heads: 2
        head_dim: 256
        max_position_embeddings: 262144
        linear_num_key_heads: 16
        linear_num_value_heads: 16
        rope_parameters:
          rope_type: default
          rope_theta: 10000000
          partial_rotary_factor: 0.25
          mrope_section: [11, 11, 10]
        tie_word_embeddings: true
        eos_token_id: 248318
      vision_config: &vision_config
        depth: 12
        hidden_size: 768
        intermediate_size: 3072
        num_heads: 12
        out_hidden_size: 1024
        hidden_act: gelu_pytorch_tanh
        patch_size: 16
        temporal_patch_size: 2
        spatial_merge_size: 2
        num_position_embeddings: 2304
        deepstack_visual_indexes: []
        rope_parameters: null
      image_token_id: 248316
      video_token_id: 248317
      vision_start_token_id: 248314
      vision_end_token_id: 248315
      tie_word_embeddings: true
    preprocessor_config.json: &preprocessor_config
      image_mean: [0.5, 0.5, 0.5]
      image_std: [0.5, 0.5, 0.5]
      do_rescale: true
      rescale_factor: 0.00392156862745098
      do_normalize: true
      size:
        shortest_edge: 65536
        longest_edge: 16777216
      do_resize: true
      resample: 3
    video_preprocessor_config.json: &video_preprocessor_config
      image_mean: [0.5, 0.5, 0.5]
      image_std: [0.5, 0.5, 0.5]
      do_rescale: true
      rescale_factor: 0.00392156862745098
      do_normalize: true
      size:
        shortest_edge: 4096
        longest_edge: 25165824
      do_resize: true
      resample: 3
      fps: null
    tokenizer_config.json: &tokenizer_config
      chat_template:
        "{% for message in messages %}{{ message.role }}: \
        {% for part in ([{'type': 'text', 'text': message.content}] if message.content is string else message.content) %}\
        {{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}\
        {% endfor %}<|im_end|>{% endfor %}assistant:{{ '<think>' if enable_thinking }}"
      eos_token: <|im_end|>
    toy_tokenizer:
      vocab_size: 248320
      special_tokens: &special_tokens [
        <|vision_start|>, <|vision_end|>, <|image_pad|>, <|video_pad|>, <|endoftext|>, <|im_end|>,
      ]

  tiny: &tiny
    config.json: &tiny_config
      model_type: qwen3_5
      architectures: [Qwen3_5ForConditionalGeneration]
      text_config: &tiny_text_config
        <<: *text_config
        vocab_size: 512
        hidden_size: 96
        intermediate_size: 160
        num_hidden_layers: 4
        num_attention_heads: 4
        max_position_embeddings: 4096
        linear_num_key_heads: 2
        linear_num_value_heads: 4
        linear_key_head_dim: 32
        linear_value_head_dim: 16
        eos_token_id: 510
      vision_config:
        <<: *vision_config
        depth: 2
        hidden_size: 128
        intermediate_size: 96
        num_heads: 2
        out_hidden_size: 96
        num_position_embeddings: 36
      image_token_id: 508
      video_token_id: 509
      vision_start_token_id: 506
      vision_end_token_id: 507
      tie_word_embeddings: true
    preprocessor_config.json:
      <<: *preprocessor_config
      size:
        shortest_edge: 4096
        longest_edge: 65536
    video_preprocessor_config.json:
      <<: *video_preprocessor_config
      size:
        shortest_edge: 4096
        longest_edge: 65536
    tokenizer_config.json: *tokenizer_config
    toy_tokenizer:
      vocab_size: 512
      special_tokens: *special_tokens

# The sizes of Qwen3.5-35B-A3B.
Qwen35Moe:
  random:
    <<: *random
    config.json:
      <<: *random_config
      model_type: qwen3_5_moe
      architectures: [Qwen3_5MoeForConditionalGeneration]
      text_config:
        <<: *text_config
        model_type: qwen3_5_moe_text
        hidden_size: 2048
        num_hidden_layers: 40
        num_attention_heads: 16
        linear_num_value_heads: 32
        num_experts: 256
        num_experts_per_tok: 8
        moe_intermediate_size: 512
        shared_expert_intermediate_size: 512
        tie_word_embeddings: false
      vision_config:
        <<: *vision_config
        depth: 27
        hidden_size: 1152
        intermediate_size: 4304
        num_heads: 16
        out_hidden_size: 2048
      tie_word_embeddings: false

  tiny:
    <<: *tiny
    config.json:
      <<: *tiny_config
      model_type: qwen3_5_moe
      architectures: [Qwen3_5MoeForConditionalGeneration]
      text_config:
        <<: *tiny_text_config
        model_type: qwen3_5_moe_text
        num_experts: 8
        num_experts_per_tok: 2
        moe_intermediate_size: 64
        shared_expert_intermediate_size: 64
        tie_word_embeddings: false
      tie_word_embeddings: false
