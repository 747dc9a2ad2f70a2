# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of Qwen3-VL-2B-Instruct.
Qwen3VL:
  random: &random
    config.json: &random_config
      model_type: qwen3_vl
      architectures: [Qwen3VLForConditionalGeneration]
      text_config: &text_config
        model_type: qwen3_vl_text
        vocab_size: 151936
        hidden_size: 2048
        intermediate_size: 6144
        num_hidden_layers: 28
        num_attention_heads: 16
        num_key_value_heads: 8
        head_dim: 128
        max_position_embeddings: 262144
        rope_theta: 5000000
        rope_scaling: {rope_type: default, mrope_interleaved: true, mrope_section: [24, 20, 20]}
        eos_token_id: 151935
      vision_config: &vision_config
        depth: 24
        hidden_size: 1024
        intermediate_size: 4096
        num_heads: 16
        out_hidden_size: 2048
        deepstack_visual_indexes: [5, 11, 17]
      vision_start_token_id: 151930
      vision_end_token_id: 151931
      image_token_id: 151932
      video_token_id: 151933
      tie_word_embeddings: true
    preprocessor_config.json: &pixels
      patch_size: 16
      image_mean: [0.5, 0.5, 0.5]
      image_std: [0.5, 0.5, 0.5]
      size: {shortest_edge: 65536, longest_edge: 16777216}
    video_preprocessor_config.json:
      <<: *pixels
      size: {shortest_edge: 4096, longest_edge: 25165824}
    tokenizer_config.json:
      chat_template:
        "{% for message in messages %}{{ message.role }}: \
        {% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
        {{ part.text if part.type == 'text' else '<|vision_start|><|' + part.type + '_pad|><|vision_end|>' }}\
        {% endfor %}{% endif %}<|im_end|>{% endfor %}assistant:"
      eos_token: <|im_end|>
    toy_tokenizer:
      vocab_size: 151936
      special_tokens: &special_tokens [
        <|vision_start|>, <|vision_end|>, <|image_pad|>, <|video_pad|>, <|endoftext|>, <|im_end|>,
      ]

  tiny: &tiny
    <<: *random
    config.json: &tiny_config
      <<: *random_config
      text_config: &tiny_text_config
        <<: *text_config
        vocab_size: 512
        hidden_size: 96
        intermediate_size: 160
        num_hidden_layers: 3
        num_attention_heads: 4
        num_key_value_heads: 2
        max_position_embeddings: 4096
        eos_token_id: 511
      vision_config:
        depth: 3
        hidden_size: 128
        intermediate_size: 96
        num_heads: 2
        out_hidden_size: 96
        num_position_embeddings: 36
        deepstack_visual_indexes: [0, 1]
      vision_start_token_id: 506
      vision_end_token_id: 507
      image_token_id: 508
      video_token_id: 509
    preprocessor_config.json: &tiny_pixels
      <<: *pixels
      size: {shortest_edge: 4096, longest_edge: 65536}
    video_preprocessor_config.json: *tiny_pixels
    toy_tokenizer:
      vocab_size: 512
      special_tokens: *special_tokens

# The sizes of Qwen3-VL-30B-A3B-Instruct.
Qwen3VLMoe:
  random:
    <<: *random
    config.json:
      <<: *random_config
      model_type: qwen3_vl_moe
      architectures: [Qwen3VLMoeForConditionalGeneration]
      text_config:
        <<: *text_config
        model_type: qwen3_vl_moe_text
        num_hidden_layers: 48
        num_attention_heads: 32
        num_key_value_heads: 4
        num_experts: 128
        num_experts_per_tok: 8
        moe_intermediate_size: 768
      vision_config:
        <<: *vision_config
        depth: 27
        hidden_size: 1152
        intermediate_size: 4304
        deepstack_visual_indexes: [8, 16, 24]
      tie_word_embeddings: false

  tiny:
    <<: *tiny
    config.json:
      <<: *tiny_config
      model_type: qwen3_vl_moe
      architectures: [Qwen3VLMoeForConditionalGeneration]
      text_config:
        <<: *tiny_text_config
        model_type: qwen3_vl_moe_text
        num_experts: 8
        num_experts_per_tok: 2
        moe_intermediate_size: 64
      tie_word_embeddings: false
