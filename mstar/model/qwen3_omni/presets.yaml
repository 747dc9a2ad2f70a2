# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of Qwen3-Omni-30B-A3B.
Qwen3Omni:
  random:
    config.json:
      model_type: qwen3_omni_moe
      thinker_config:
        text_config: &text_config
          vocab_size: 152064
          hidden_size: 2048
          intermediate_size: 6144
          num_hidden_layers: 48
          num_attention_heads: 32
          num_key_value_heads: 4
          head_dim: 128
          max_position_embeddings: 65536
          rope_theta: 1000000
          moe_intermediate_size: 768
          num_experts: 128
          num_experts_per_tok: 8
          norm_topk_prob: true
          rope_scaling:
            rope_type: default
            mrope_section: [24, 20, 20]
        audio_config:
          encoder_layers: 32
          d_model: 1280
          encoder_attention_heads: 20
          encoder_ffn_dim: 5120
          downsample_hidden_size: 480
          output_dim: 2048
        vision_config:
          depth: 27
          hidden_size: 1152
          num_heads: 16
          intermediate_size: 4304
          deepstack_visual_indexes: [8, 16, 24]
          out_hidden_size: 2048
        user_token_id: 152050
        assistant_token_id: 152051
        audio_start_token_id: 152052
        audio_token_id: 152053
        audio_end_token_id: 152054
        vision_start_token_id: 152055
        image_token_id: 152056
        video_token_id: 152057
        vision_end_token_id: 152058
        tts_pad_token_id: 152059
        tts_bos_token_id: 152060
        tts_eos_token_id: 152061
        im_start_token_id: 152062
        im_end_token_id: 152063
        position_id_per_seconds: 13
      talker_config: &talker_config
        text_config:
          <<: *text_config
          num_hidden_layers: 20
          hidden_size: 1024
          num_attention_heads: 16
          num_key_value_heads: 2
          intermediate_size: 2048
          num_experts_per_tok: 6
          moe_intermediate_size: 384
          shared_expert_intermediate_size: 768
          vocab_size: 3072
        code_predictor_config:
          num_hidden_layers: 5
          hidden_size: 1024
          num_attention_heads: 16
          num_key_value_heads: 8
          head_dim: 128
          intermediate_size: 3072
          vocab_size: 2048
          num_code_groups: 16
          rope_theta: 1000000
        num_code_groups: 16
        thinker_hidden_size: 2048
        accept_hidden_layer: 24
        spatial_merge_size: 2
        user_token_id: 152050
        assistant_token_id: 152051
        audio_start_token_id: 152052
        audio_token_id: 152053
        audio_end_token_id: 152054
        vision_start_token_id: 152055
        image_token_id: 152056
        video_token_id: 152057
        vision_end_token_id: 152058
        tts_pad_token_id: 152059
        tts_bos_token_id: 152060
        tts_eos_token_id: 152061
        im_start_token_id: 152062
        im_end_token_id: 152063
        position_id_per_seconds: 13
        codec_pad_id: 2148
        codec_bos_id: 2149
        codec_eos_token_id: 2150
        codec_nothink_id: 2155
        codec_think_bos_id: 2156
        codec_think_eos_id: 2157
        speaker_id:
          chelsie: 2301
          ethan: 2302
          aiden: 2303
      code2wav_config:
        num_hidden_layers: 8
        hidden_size: 1024
        num_attention_heads: 16
        num_key_value_heads: 16
        head_dim: 64
        intermediate_size: 3072
        decoder_dim: 1536
        sliding_window: 72
        codebook_size: 2048
        num_quantizers: 16
        upsampling_ratios: [2, 2]
        upsample_rates: [8, 5, 4, 3]
      user_token_id: 152050
      assistant_token_id: 152051
      audio_start_token_id: 152052
      audio_token_id: 152053
      audio_end_token_id: 152054
      vision_start_token_id: 152055
      image_token_id: 152056
      video_token_id: 152057
      vision_end_token_id: 152058
      tts_pad_token_id: 152059
      tts_bos_token_id: 152060
      tts_eos_token_id: 152061
      im_start_token_id: 152062
      im_end_token_id: 152063
    generation_config.json:
      talker_max_new_tokens: 4096
    preprocessor_config.json:
      min_pixels: 3136
      max_pixels: 12845056
      image_mean: [0.5, 0.5, 0.5]
      image_std: [0.5, 0.5, 0.5]
    chat_template.json: &chat_template
      chat_template:
        "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}\
        {% if turn.content is string %}{{ turn.content }}{% else %}\
        {% for part in turn.content %}{% if part.type == 'text' %}{{ part.text }}\
        {% elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>{% else %}\
        <|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}\
        <|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}\
        <|im_start|>assistant{{ '\\n' }}{% endif %}"
    toy_tokenizer:
      vocab_size: 152064
      special_tokens: &special_tokens [
        user, assistant, <|audio_start|>, <|audio_pad|>, <|audio_end|>, <|vision_start|>,
        <|image_pad|>, <|video_pad|>, <|vision_end|>, <tts_pad>, <tts_text_bos>, <tts_text_eod>,
        <|im_start|>, <|im_end|>,
      ]

  tiny:
    config.json:
      model_type: qwen3_omni_moe
      thinker_config:
        text_config: &text_config_2
          vocab_size: 512
          hidden_size: 96
          intermediate_size: 160
          num_hidden_layers: 4
          num_attention_heads: 4
          num_key_value_heads: 2
          head_dim: 64
          max_position_embeddings: 4096
          moe_intermediate_size: 64
          num_experts: 8
          num_experts_per_tok: 2
          norm_topk_prob: true
          rope_theta: 1000000
          rope_scaling:
            rope_type: default
            mrope_section: [12, 10, 10]
        audio_config:
          encoder_layers: 2
          d_model: 128
          encoder_attention_heads: 2
          encoder_ffn_dim: 96
          downsample_hidden_size: 8
          output_dim: 96
        vision_config:
          depth: 3
          hidden_size: 64
          num_heads: 1
          intermediate_size: 48
          deepstack_visual_indexes: [0, 1]
          out_hidden_size: 96
        user_token_id: 498
        assistant_token_id: 499
        audio_start_token_id: 500
        audio_token_id: 501
        audio_end_token_id: 502
        vision_start_token_id: 503
        image_token_id: 504
        video_token_id: 505
        vision_end_token_id: 506
        tts_pad_token_id: 507
        tts_bos_token_id: 508
        tts_eos_token_id: 509
        im_start_token_id: 510
        im_end_token_id: 511
        position_id_per_seconds: 13
      talker_config:
        <<: *talker_config
        text_config:
          <<: *text_config_2
          num_hidden_layers: 2
          hidden_size: 48
          intermediate_size: 40
          num_experts: 4
          moe_intermediate_size: 16
          shared_expert_intermediate_size: 32
          vocab_size: 3072
        code_predictor_config:
          num_hidden_layers: 1
          hidden_size: 48
          num_attention_heads: 4
          num_key_value_heads: 2
          head_dim: 16
          intermediate_size: 48
          vocab_size: 2048
          num_code_groups: 4
          rope_theta: 1000000
        num_code_groups: 4
        thinker_hidden_size: 96
        accept_hidden_layer: 3
        user_token_id: 498
        assistant_token_id: 499
        audio_start_token_id: 500
        audio_token_id: 501
        audio_end_token_id: 502
        vision_start_token_id: 503
        image_token_id: 504
        video_token_id: 505
        vision_end_token_id: 506
        tts_pad_token_id: 507
        tts_bos_token_id: 508
        tts_eos_token_id: 509
        im_start_token_id: 510
        im_end_token_id: 511
      code2wav_config:
        num_hidden_layers: 2
        hidden_size: 32
        num_attention_heads: 2
        num_key_value_heads: 2
        head_dim: 16
        intermediate_size: 32
        decoder_dim: 64
        sliding_window: 6
        codebook_size: 2048
        num_quantizers: 4
        upsampling_ratios: [2, 2]
        upsample_rates: [8, 5, 4, 3]
      user_token_id: 498
      assistant_token_id: 499
      audio_start_token_id: 500
      audio_token_id: 501
      audio_end_token_id: 502
      vision_start_token_id: 503
      image_token_id: 504
      video_token_id: 505
      vision_end_token_id: 506
      tts_pad_token_id: 507
      tts_bos_token_id: 508
      tts_eos_token_id: 509
      im_start_token_id: 510
      im_end_token_id: 511
    generation_config.json:
      # Random weights seldom sample the end code.
      talker_max_new_tokens: 25
    preprocessor_config.json:
      min_pixels: 3136
      max_pixels: 65536
      image_mean: [0.5, 0.5, 0.5]
      image_std: [0.5, 0.5, 0.5]
    chat_template.json: *chat_template
    toy_tokenizer:
      vocab_size: 512
      special_tokens: *special_tokens
