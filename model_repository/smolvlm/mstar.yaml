model: smolvlm
