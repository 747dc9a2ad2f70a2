# The public names of each module or class, and the flags of the commands page.
flags: [--api-key, --baseline, --cache-dir, --checkpoint, --clip-seconds, --commit, --compile-level,
  --concurrency, --config, --enable-metrics, --enable-nvtx, --frontend, --gpus, --log-level, --log-stats-file,
  --mooncake-port, --options, --output, --output-tokens, --port, --prefix-tokens, --prompt-tokens,
  --rounds, --runs, --rust-frontend, --served-model-name, --socket-path-prefix, --tcp-transfer-device,
  --tensor-comm-protocol, --timeout, --upload-dir, --url, --weights, --words, --workload]
imports:
  mstar: [MStarClient, AsyncMStarClient]
  mstar.client: [AsyncCall, AsyncMStarClient, AudioBuffer, AudioChunk, Call, GenerateResult, ImageChunk,
    MStarClient, Segment, TensorChunk, TextChunk, Transcript, Word]
  mstar.engine: [Engine, EngineConfig, EngineStats, LiveCall, Telemetry, Transport, load_config, parse_config]
  mstar.engine:Engine: [start, close, generate, submit, open_call, abort, health, wait_for_failure,
    metrics, placement, devices, stats, worker_pids]
  mstar.engine:LiveCall: [append, end_input, chunks, abort]
  mstar.errors: [RequestError, BadRequest, Aborted, StartupError, ConfigError]
  mstar.graph: [Attention, BadRequest, ChatOptions, Checkpoint, Collected, ConfigError, ContextCache,
    GenerateRequest, Media, Message, Model, Node, Options, PagedCache, Policy, Prompt, Recogniser,
    RecurrentState, Ref, Request, Sampling, Segment, Sequence, Splice, StartupError, StateSlots, Stream,
    TextModel, TextOptions, TextPrompt, TimedSegment, TimedWord, TokenNode, TokenWalk, Tokenizer,
    Transcript, TranscriptionOptions, TranscriptionSettings, Voices, Walk, Window, Windows, find_loop,
    split_passages, split_sentences, write_toy_tokenizer]
  mstar.graph:Checkpoint: [read, write, part]
  mstar.graph:Model: [declare, prepare, run, default_weights, extra_files, companions, input_modalities,
    output_modalities, tasks, options_type, settings_type, client_streams, write_configs, warm_up,
    prepares_quickly, prepare_input, open_input, count_input, check_segments]
  mstar.graph:Request: [sequence, stream, output, collect, pace, is_placed, client_stream]
  mstar.graph:TextModel: [prompt_ids, sampling, output_budget]
  mstar.layers: [Batch, Capture, CentredNorm, Embedding, EncoderLayer, ExpertLayers, FeedForward,
    FusedLinear, Linear, MixtureOfExperts, OutputHead, PagedAttention, RMSNorm, RaggedAttention, Recurrence,
    Rotary, Rotation, Step, TokenRules, Weights, encode, mark_as_decoder, swiglu]
  mstar.layers:Batch: [stack, splice, attention, ragged, noise, read_slots, write_slots, read_cache,
    write_cache, replay]
  mstar.layers:Weights: [load, part, tensor]
  mstar.media: [SoundFrames, Video, decode_audio, decode_frames, decode_image, decode_video]
  mstar.media.raw: [picture_file, frames_file]
  mstar.media.recording: [Recording, Clip]
  mstar.protocol: [GenerateRequest, Message, ToolCall, Media, Chunk, Usage, TokenLogprobs]
  mstar.server.app: [create_app]
