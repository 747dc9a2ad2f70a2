# The flags of `vllm serve` that set no key of a config. Each is one of these:
#   a switch that asks for what mstar does anyway: {}
#   a flag with any value:                         {takes: any}
#   a flag with values that ask for nothing else:  {takes: [...], advice: for the other values}
#   a flag that is always refused:                 {advice: ...}
# `note` is a warning, for a flag that is accepted although mstar does something else.

async-scheduling: {}
disable-custom-all-reduce: {}
disable-fastapi-docs: {}
disable-frontend-multiprocessing: {}
disable-log-requests: {}
disable-log-stats: {}
disable-uvicorn-access-log: {}
enable-auto-tool-choice: {}
enable-chunked-prefill: {}
enable-reasoning: {}
enable-request-id-headers: {}
no-enable-log-requests: {}

guided-decoding-backend: {takes: any}
max-cpu-loras: {takes: any}
max-log-len: {takes: any}
max-seq-len-to-capture: {takes: any}
reasoning-parser: {takes: any}
swap-space: {takes: any}
tool-call-parser: {takes: any}
uvicorn-log-level: {takes: any}
limit-mm-per-prompt: {takes: any, note: a request may have as many of 64 files as fit in the context}

api-server-count: {takes: ["1"], advice: "for more frontends, run workers behind Dynamo"}
chat-template-content-format: {takes: [auto], advice: the model's input modalities decide the format}
config-format: {takes: [auto, hf], advice: mstar reads checkpoints in Hugging Face's layout}
cpu-offload-gb: {takes: ["0"], advice: "weights stay on the device, so use --quantization or -tp"}
distributed-executor-backend:
  takes: [mp, uni]
  advice: one engine runs on one host, and Dynamo joins hosts
generation-config:
  takes: [auto]
  advice: the checkpoint's generation_config.json applies, so edit it or send the options
kv-cache-dtype: {takes: [auto], advice: the KV cache has the type that --dtype sets}
load-format:
  takes: [auto, safetensors, hf, pt]
  advice: for random weights, use --weights random
lora-dtype: {takes: [auto], advice: adapters have the type that --dtype sets}
max-logprobs: {takes: ["20"], advice: a request may ask for up to 20}
model-impl: {takes: [auto, vllm], advice: "use a config with 'model: transformers'"}
pipeline-parallel-size: {takes: ["1"], short: -pp, advice: use --tensor-parallel-size}
response-role: {takes: [assistant], advice: every reply has the role 'assistant'}
runner: {takes: [auto, generate], advice: mstar serves no pooling models}
scheduling-policy: {takes: [fcfs, priority], advice: a request's priority always applies}
seed: {takes: ["0"], advice: send a seed with each request}
task: {takes: [auto, generate, transcription], advice: mstar serves no pooling models}
tokenizer-mode: {takes: [auto, hf, slow], advice: mstar reads Hugging Face's tokenizer files}

allowed-local-media-path: {advice: send files as base64 data URLs}
compilation-config: {advice: use -O or --enforce-eager}
default-chat-template-kwargs: {advice: "send chat_template_kwargs, or set them in --chat-template"}
enable-log-requests: {advice: "mstar logs each request, but never its content"}
enable-prompt-tokens-details: {advice: read mstar_prefix_cache_hit_tokens_total from /metrics}
enable-sleep-mode: {advice: stop the server to free its memory}
hf-overrides: {advice: serve a copy of the checkpoint with an edited config.json}
hf-token: {advice: set HF_TOKEN}
kv-transfer-config: {advice: use Dynamo's prefill and decode roles}
middleware: {advice: put a gateway in front of the server}
mm-processor-kwargs: {advice: send the model's options with each request}
no-enable-chunked-prefill: {advice: raise --max-num-batched-tokens instead}
num-gpu-blocks-override: {advice: set the cache's max_num_pages in a config}
otlp-traces-endpoint: {advice: set OTEL_EXPORTER_OTLP_ENDPOINT}
override-generation-config: {advice: "edit generation_config.json, or send the options"}
root-path: {advice: have the proxy remove the prefix}
rope-scaling: {advice: serve a copy of the checkpoint with an edited config.json}
speculative-config: {advice: it affects only speed and can be removed}
ssl-certfile: {advice: end TLS at a proxy}
ssl-keyfile: {advice: end TLS at a proxy}
tokenizer: {advice: put the tokenizer's files in the checkpoint's folder}
