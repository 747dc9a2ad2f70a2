# The files that `--weights random` (published sizes) and `--weights tiny` write.

# The sizes of Qwen3-30B-A3B.
Qwen3Moe:
  random:
    config.json:
      model_type: qwen3_moe
      architectures: [Qwen3MoeForCausalLM]
      vocab_size: 151936
      hidden_size: 2048
      intermediate_size: 6144
      num_hidden_layers: 48
      num_attention_heads: 32
      num_key_value_heads: 4
      head_dim: 128
      max_position_embeddings: 40960
      rope_theta: 1000000
      moe_intermediate_size: 768
      num_experts: 128
      num_experts_per_tok: 8
      norm_topk_prob: true
      eos_token_id: 151935
    toy_tokenizer:
      vocab_size: 151936
      special_tokens: [<|end|>]

  tiny:
    config.json:
      model_type: qwen3_moe
      architectures: [Qwen3MoeForCausalLM]
      vocab_size: 512
      hidden_size: 96
      intermediate_size: 160
      num_hidden_layers: 2
      num_attention_heads: 4
      num_key_value_heads: 2
      head_dim: 64
      max_position_embeddings: 4096
      moe_intermediate_size: 64
      num_experts: 8
      num_experts_per_tok: 2
      norm_topk_prob: true
      eos_token_id: 511
    toy_tokenizer:
      vocab_size: 512
      special_tokens: [<|end|>]
