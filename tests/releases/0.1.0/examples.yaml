# The code blocks of the docs, by page and language.
README:
  bash:
  - |
    make serve        # makes .venv, installs mstar, and serves SmolVLM-256M on localhost:8000
  - |
    curl -s localhost:8000/v1/chat/completions -H 'Content-Type: application/json' -d @- <<END
    {"model": "smolvlm", "max_tokens": 30, "messages": [{"role": "user", "content": [
      {"type": "image_url", "image_url": {"url": "data:image/png;base64,$(base64 -w0 docs/circle.png)"}},
      {"type": "text", "text": "What is in this picture?"}]}]}
    END
  - |
    make serve FRONTEND=dynamo                  # the same request, through Dynamo's frontend
    make serve FRONTEND=triton                  # through tritonserver
    make serve MODEL=openai/whisper-tiny        # a family, a Hugging Face id or a folder
    make serve MODEL=kokoro                     # text to speech
    make test                                   # installs all the tests need, then lints and tests
adding-a-model:
  bash:
  - |
    pip install ./examples/gpt2
    mstar serve gpt2                      # also with --frontend dynamo or --frontend triton
  python:
  - |
    from torch import nn

    from mstar import graph, layers

    VOCAB, HEADS, HEAD_DIM = 512, 2, 64
    WIDTH = HEADS * HEAD_DIM


    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = layers.Embedding(VOCAB, WIDTH)
            self.qkv = layers.FusedLinear(WIDTH, {"q": WIDTH, "k": WIDTH, "v": WIDTH})
            self.rotary = layers.Rotary(HEAD_DIM, {"rope_theta": 10_000})
            self.head = layers.OutputHead(VOCAB, WIDTH)

        def forward(self, batch):
            attention, x = batch.attention("attn"), self.embed(batch.tokens)
            q, k, v = self.qkv.heads(x, HEAD_DIM)
            return x + attention(0, q, k, v, self.rotary(attention.positions))

        def logits(self, hidden):
            return self.head(hidden)


    class Parrot(graph.TextModel):
        tasks = ("chat", "completions")

        @classmethod
        def write_configs(cls, checkpoint, tiny):
            checkpoint.write("config.json", {"eos_token_id": VOCAB - 1})
            graph.write_toy_tokenizer(checkpoint, VOCAB, ["<end>"])

        def declare(self):
            cache = graph.PagedCache(
                name="kv_cache", layers=1, kv_heads=HEADS, head_dim=HEAD_DIM, max_seq_len=256
            )
            attn = graph.Attention(name="attn", heads=HEADS, head_dim=HEAD_DIM, cache=cache)
            self.LLM = graph.TokenNode("LLM", lambda w: w.load(Network()), [attn], vocab_size=VOCAB)

        def prepare(self, request, options):
            ids = self.prompt_ids(request, self.LLM, "kv_cache")
            return graph.TextPrompt(
                ids=ids,
                prompt_tokens=len(ids),
                sampling=self.sampling(options),
                max_tokens=self.output_budget("kv_cache", len(ids), options.max_output_tokens),
            )

        async def run(self, request, prompt):
            kv, text, sampling = request.sequence("kv_cache"), request.stream("text"), prompt.sampling
            first = self.LLM.prefill(prompt.ids, kv, sampling=sampling, emit=text)
            self.LLM.decode.loop(first, kv, sampling=sampling, limit=prompt.max_tokens - 1, emit=text)
            request.output("text", text)
  toml:
  - |
    [project.entry-points."mstar.models"]
    gpt2 = "mstar_gpt2:Gpt2"
chat:
  bash:
  - |
    aiperf profile -m smolvlm --url http://127.0.0.1:8000 --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct \
      --endpoint-type chat --streaming --concurrency 4 --request-count 12 --isl 32 --osl 16 \
      --extra-inputs ignore_eos:true --use-server-token-count --no-gpu-telemetry
  python:
  - |
    from openai import OpenAI

    client = OpenAI(base_url="http://localhost:8000/v1", api_key="unused")
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green", "blue"]}},
        "required": ["colour"],
        "additionalProperties": False,
    }
    reply = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "What colour is grass?"}],
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
    )
    print(reply.choices[0].message.content)
  - |
    import base64

    reply = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "What colour is grass?"}],
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "wav"},
    )
    message = reply.choices[0].message
    wav, words = base64.b64decode(message.audio.data), message.audio.transcript
  yaml:
  - |
    private_media_hosts: [files.internal, "10.0.0.7:9000"]   # allowed although not public
commands:
  bash:
  - |
    python3 -m venv mstar-env
    . mstar-env/bin/activate
    pip install "$SOURCE"
    mstar install dynamo-frontend triton    # only for those two frontends
  - |
    mstar serve smolvlm                               # a family, or the name of a file in configs/
    mstar serve HuggingFaceTB/SmolLM2-135M-Instruct   # a Hugging Face id or a folder
    mstar serve whisper --weights tiny                # random weights: no download
    mstar-serve --config configs/smolvlm.yaml         # `mstar serve --config`, but with RDMA as default
  - |
    mstar bench --concurrency 1,16
    mstar bench --workload speech --output-tokens 168 --options '{"voice": "leo"}'
    mstar bench --workload transcription --clip-seconds 8 --output-tokens 28
config:
  yaml:
  - |
    model: smolvlm
    max_seq_len: 4096
    node_groups:
      - {node_names: [LLM], ranks: [0]}
      - {node_names: [vit_encoder], ranks: [1]}
    rank_devices: {1: 0}
    resources:
      kv_cache: {max_num_pages: 2048}
  - |
    warmup_requests:
      - {text: "Hello. ", repeat: 500, model_kwargs: {max_output_tokens: 4}}
      - {text: "What is this?", files: [docs/circle.png], model_kwargs: {max_output_tokens: 4}}
  - |
    knobs: {gc_gen0_threshold: 50000, step_thread_core: auto}
cuda-graphs:
  python:
  - |
    import torch

    from mstar.layers import Capture


    class Smoother(torch.nn.Module):
        def captures(self):
            return [Capture(self.smooth, (torch.zeros(256),), state=("level",))]

        def smooth_chunk(self, batch):
            return batch.replay(self.smooth, batch.stack("samples"))

        def smooth(self, batch, samples):
            level = 0.9 * batch.read_slots("level") + 0.1 * samples
            batch.write_slots("level", level)
            return level
dynamo:
  bash:
  - |
    mstar install dynamo-frontend
    mstar serve smolvlm --frontend dynamo
  - |
    DYN_SYSTEM_PORT=9090 python -m mstar.integrations.dynamo smolvlm --enable-metrics
  - |
    python -m mstar.integrations.dynamo smolvlm --role encode
    python -m mstar.integrations.dynamo smolvlm --role prefill --use-encoder
    python -m mstar.integrations.dynamo smolvlm --role decode
  - |
    python -m dynamo.frontend --kserve-grpc-server --http-port 8001 --grpc-metrics-port 8002
  json:
  - |
    [{"type": "text", "text": "Hello"}, {"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,..."}}]
experts:
  python:
  - |
    self.mlp = layers.MixtureOfExperts(width, inner, experts, top_k, renormalise=True)
  yaml:
  - |
    model: qwen3_moe
    node_groups:
      - node_names: [LLM]
        ranks: [0, 1]
        tp_size: 2
        ep_config: {parallel: ep, log_expert_load_every: 500}
fp8:
  yaml:
  - |
    model: llama
    node_groups:
      - {node_names: [LLM], ranks: [0], quantization: fp8}
http-api:
  bash:
  - |
    curl localhost:8000/generate -F files=@docs/circle.png -F text='What is this?' \
      -F model_kwargs='{"max_output_tokens": 20}'
images:
  python:
  - |
    import base64
    from pathlib import Path

    from openai import OpenAI

    images = OpenAI(base_url="http://localhost:8000/v1", api_key="none").images
    made = images.generate(prompt="A yellow boat", size="1024x768", extra_body={"seed": 1})
    Path("boat.png").write_bytes(base64.b64decode(made.data[0].b64_json))
    edited = images.edit(image=Path("boat.png"), prompt="Make it green")
kv-cache:
  yaml:
  - |
    resources:
      kv_cache: {max_num_pages: 8192, cpu_offload_pages: 32768}
live:
  bash:
  - |
    mstar serve whisper_tiny
  json:
  - |
    {"request_id": "a", "output_modalities": "audio,text", "model_kwargs": {"seed": 1}}
    {"request_id": "a", "append": [{"name": "1.wav", "data": "UklGR..."}]}
    {"request_id": "a", "append": {"files": [{"data": "AAD/..."}], "model_kwargs": {"sample_rate": 16000}}}
    {"request_id": "a", "end_input": true}
  python:
  - |
    import base64

    import soundfile
    from openai import OpenAI

    samples, rate = soundfile.read("speech.wav", dtype="int16")
    client = OpenAI(base_url="http://localhost:8000/v1", api_key="none")
    with client.realtime.connect(extra_query={"intent": "transcription"}) as call:
        audio = {"input": {"format": {"type": "audio/pcm", "rate": rate}}}
        call.session.update(session={"type": "transcription", "audio": audio})
        # A microphone would send small pieces. The second of silence ends the last turn.
        for piece in (samples.tobytes(), bytes(2 * rate)):
            call.input_audio_buffer.append(audio=base64.b64encode(piece).decode())
        for event in call:
            if event.type == "conversation.item.input_audio_transcription.completed":
                print(event.transcript)
                break
  - |
    import base64
    from pathlib import Path

    import soundfile
    from openai import OpenAI

    samples, rate = soundfile.read("speech.wav", dtype="int16")
    client, reply = OpenAI(base_url="http://localhost:8000/v1", api_key="none"), b""
    with client.realtime.connect() as call:
        audio = {"input": {"format": {"type": "audio/pcm", "rate": rate}}}
        call.session.update(session={"type": "realtime", "instructions": "Be brief.", "audio": audio})
        call.input_audio_buffer.append(audio=base64.b64encode(samples).decode())
        call.input_audio_buffer.commit()
        for event in call:
            if event.type == "response.output_audio.delta":
                reply += base64.b64decode(event.delta)
            elif event.type in ("response.done", "error"):
                break
    Path("reply.pcm").write_bytes(reply)  # 16-bit, at 24 kHz
  - |
    from mstar import MStarClient
    from mstar.client import AudioBuffer

    with MStarClient("http://localhost:8000").call(output_modalities="audio,text") as call:
        for _ in range(10):
            call.append(AudioBuffer(bytes(2 * 1280), 16_000))
            for event in call.poll():
                print(event)
        call.end_input()
        for event in call:
            print(event)
        print(call.finish_reason, call.usage)
  - |
    class Echo(Model):
        input_modalities = output_modalities = ("audio",)
        client_streams = ("audio_in",)

        def open_input(self, stream):
            return SoundFrames(16_000, 1280)

        async def run(self, request, prompt):
            echo = self.reflect.map(request.client_stream("audio_in"))
            request.output("audio", echo, sample_rate=16_000)
metrics:
  bash:
  - |
    mstar serve llama --weights tiny --enable-metrics --log-stats
  - |
    curl -s localhost:8000/generate -F text=Hello -F model_kwargs='{"max_output_tokens": 8}'
    curl -s localhost:8000/metrics | grep '^mstar_requests_total'
models/bagel:
  bash:
  - |
    mstar serve bagel    # ByteDance-Seed/BAGEL-7B-MoT on one GPU
    curl localhost:8000/generate -F files=@docs/circle.png -F text='What is this?'
    curl localhost:8000/v1/images/generations -H 'Content-Type: application/json' \
      -d '{"prompt": "A lighthouse at dusk", "seed": 1}' | jq -r '.data[0].b64_json' | base64 -d > out.png
    curl localhost:8000/v1/images/edits -F image=@out.png -F prompt='Make it winter'
models/kokoro:
  bash:
  - |
    mstar install kokoro
    mstar serve kokoro
    curl localhost:8000/v1/audio/speech -H 'Content-Type: application/json' -o hello.mp3 \
      -d '{"input": "Hello there.", "voice": "af_heart(2)+af_bella"}'
models/nemotron-duplex:
  bash:
  - |
    mstar serve nemotron_duplex
    curl localhost:8000/generate -F files=@question.wav -F text='Answer briefly.' -F output_modalities=text,audio
models/orpheus:
  bash:
  - |
    mstar serve orpheus                    # both nodes on one GPU, as in orpheus_colocated
    mstar serve orpheus_pd_disaggregated   # prompts and SNAC on one GPU, decoding on another
    mstar serve orpheus_tp2                # the LLM over two GPUs
    curl localhost:8000/v1/audio/speech -H 'Content-Type: application/json' \
      -d '{"input": "Well <laugh> that went fine.", "voice": "leo"}' -o out.mp3
models/pi05:
  bash:
  - |
    mstar serve pi05
    curl localhost:8000/generate -F text='Pick up the cup' -F files=@base.png -F files=@wrist.png \
      -F model_kwargs='{"robot_state": [0.1, -0.4, 0.0]}'
  python:
  - |
    import numpy as np
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    policy = WebsocketClientPolicy("localhost", 8000, api_key=None)
    observation = {
        "observation/exterior_image_1_left": np.zeros((224, 224, 3), np.uint8),
        "observation/wrist_image_left": np.zeros((224, 224, 3), np.uint8),
        "observation/joint_position": np.zeros(7),
        "observation/gripper_position": np.zeros(1),
        "prompt": "Pick up the cup",
    }
    print(policy.infer(observation)["actions"].shape)
models/qwen3-5:
  bash:
  - |
    mstar serve qwen3_5                    # Qwen/Qwen3.5-0.8B
    mstar serve Qwen/Qwen3.5-9B
    mstar serve qwen3_5_split              # the vision encoder as a second worker on the same GPU
    mstar serve qwen3_5_pd_disaggregated   # prompts on one GPU, replies on another
  yaml:
  - |
    resources:
      recurrent_state: {max_num_slots: 64}
models/qwen3-asr:
  bash:
  - |
    mstar serve qwen3_asr                  # Qwen/Qwen3-ASR-1.7B
    mstar serve Qwen/Qwen3-ASR-0.6B
    mstar serve qwen3_asr_split            # the encoder and the decoder as two workers on one GPU, under MPS
    curl localhost:8000/v1/audio/transcriptions -F file=@talk.mp3 -F response_format=srt -F window_seconds=8
models/qwen3-omni:
  bash:
  - |
    mstar serve qwen3_omni                                            # two GPUs
    mstar serve qwen3omni_colocated --weights tiny                    # noise, with no download
models/qwen3-tts:
  bash:
  - |
    mstar serve qwen3_tts
    curl localhost:8000/v1/audio/speech -H 'Content-Type: application/json' -o hello.wav \
      -d '{"input": "Hello there.", "voice": "ryan", "language": "en", "response_format": "wav"}'
models/vjepa2:
  bash:
  - |
    mstar serve vjepa2
  python:
  - |
    from mstar import MStarClient

    client = MStarClient()
    [latents] = client.generate(video="clip.mp4", skip_predictor=True).tensors
    print(latents.shape)  # (8192, 1024)
  - |
    import io

    import msgspec
    import numpy as np
    from websockets.sync.client import connect

    np.save(clip := io.BytesIO(), np.zeros((64, 256, 256, 3), np.uint8))
    request = {
        "files": [{"data": clip.getvalue()}],
        "model_kwargs": {"skip_predictor": True, "latent_dtype": "float16"},
    }
    with connect("ws://localhost:8000/generate/ws", max_size=None, compression=None) as socket:
        socket.send(msgspec.msgpack.encode(request))
        reply = msgspec.msgpack.decode(socket.recv())
    latents = np.frombuffer(reply["data"], reply["metadata"]["dtype"]).reshape(
        reply["metadata"]["shape"]
    )
models/vjepa2-ac:
  bash:
  - |
    mstar serve vjepa2_ac
  python:
  - |
    import numpy as np
    from mstar import MStarClient

    client = MStarClient()
    frames = np.zeros((1, 256, 256, 3), np.uint8)
    state, forward = [0.5, 0, 0.3, 3.1, 0, 0, 0], [0.02, 0, 0, 0, 0, 0, 0]
    for step in client.stream(
        video=frames, states=[state], actions=[forward] * 16, rollout_horizon=16, stream_rollout=True
    ):
        print(step.array.shape)  # (256, 1408)
  - |
    goal = np.full((256, 256, 3), 255, np.uint8)
    [plan] = client.generate(
        video=frames, images=goal, states=[state], mpc=True, output_modalities="action", seed=1
    ).tensors
    print(plan.shape)  # (2, 7)
models/whisper:
  bash:
  - |
    MSTAR_TEST_SPEECH=folder pytest -s tests/model/test_whisper_speech.py -k ten_minutes
operations:
  bash:
  - |
    make soak                                   # the traffic below, then the kills
    make soak ARGS="--seed 1 --requests 2000"
  - |
    python -m tests.soak --device cuda --dtype bfloat16 --small-caches --timeout 2 --within 60 --endings
parallelism:
  console:
  - |
    $ mstar check smolvlm_split --weights random
    Placement
      LLM (prefill, decode): ranks [0]
      vit_encoder (prefill): ranks [1]

    Rank 0 on GPU 0, bfloat16
      LLM weights                310.8 MiB
      LLM sampler                48.2 MiB
      total                      359.1 MiB
      kv_cache                   from what is left, at 22.5 KiB per token
    Rank 1 on GPU 0, bfloat16
      vit_encoder weights        178.4 MiB
      total                      178.4 MiB
    Activations, CUDA graphs and attention scratch come on top.

    smolvlm_split is valid.
python-api:
  python:
  - |
    import asyncio

    from mstar.engine import Engine, parse_config
    from mstar.protocol import GenerateRequest, Message


    async def main():
        async with Engine(parse_config({"model": "llama", "weights": "tiny"})) as engine:
            request = GenerateRequest(
                messages=[Message("user", ["Hello"])], options={"max_output_tokens": 8}
            )
            async for chunk in engine.generate(request):
                print(chunk.text, end="")
            print("\n", chunk.finish_reason, chunk.usage)


    asyncio.run(main())
sdk:
  python:
  - |
    from mstar import MStarClient

    client = MStarClient("http://localhost:8000")
  - |
    reply = client.chat("What is this?", images="circle.png", max_output_tokens=20)
    print(reply.text, reply.usage)

    for event in client.stream(text="Tell me a story.", max_output_tokens=20):
        print(event.text, end="")
  - |
    from pathlib import Path

    audio = client.tts("Hello there.", voice=client.voices()[0], speed=1.2)
    audio.to_wav("hello.wav")
    Path("hello.mp3").write_bytes(client.tts("Hello there.", response_format="mp3"))

    for event in client.stream(text="Play this as it comes.", output_modalities="audio"):
        print(len(event.pcm), event.sample_rate)
  - |
    print(client.transcribe("speech.wav", language="en", max_output_tokens=20))

    transcript = client.transcribe("speech.wav", timestamps="word", max_output_tokens=20)
    for part in transcript.segments + transcript.words:
        print(part.start, part.end, part.text)
  - |
    from pathlib import Path

    picture = client.generate_image("A yellow boat")
    Path("boat.png").write_bytes(client.edit_image("Make it green", picture))
  - |
    import numpy as np

    cameras = [np.zeros((224, 224, 3), np.uint8), np.zeros((224, 224, 3), np.uint8)]
    actions = client.act("Pick up the cup", cameras, state=np.zeros(8), seed=1)
    print(actions.shape, actions.dtype)
  - |
    import asyncio

    from mstar import AsyncMStarClient


    async def main():
        async with AsyncMStarClient("http://localhost:8000") as client:
            questions = [client.chat(f"What is {n} + {n}?", max_output_tokens=8) for n in range(4)]
            print([reply.text for reply in await asyncio.gather(*questions)])


    asyncio.run(main())
  - |
    from mstar.errors import RequestError

    try:
        client.chat("Hello", topk=5)
    except RequestError as error:
        print(error.status, error)
speech:
  bash:
  - |
    curl localhost:8000/v1/audio/speech -H 'Content-Type: application/json' \
      -d '{"input": "Hello there.", "voice": "nova"}' -o hello.mp3
  python:
  - |
    from openai import OpenAI

    client = OpenAI(base_url="http://localhost:8000/v1", api_key="none")
    with client.audio.speech.with_streaming_response.create(
        model="orpheus",
        input="Hello there.",
        voice="leo",
        response_format="wav",
        extra_body={"seed": 7},
    ) as reply:
        reply.stream_to_file("hello.wav")
  - |
    async for number, ids in request.pace(prompt.sentences):
        kv, codes = request.sequence("kv_cache", f"sentence {number}"), request.stream("codes")
        first = self.LLM.prefill(ids, kv, sampling=prompt.sampling, emit=codes)
        self.LLM.decode.loop(first, kv, sampling=prompt.sampling, limit=prompt.limit, emit=codes)
        audio = self.codec_chunk.map(codes.window(63, stride=28, flush=True))
        request.output("audio", audio, sample_rate=self.sample_rate)
transcription:
  bash:
  - |
    mstar serve whisper_tiny
    curl localhost:8000/v1/audio/transcriptions -F file=@talk.mp3 -F response_format=srt
  python:
  - |
    from openai import OpenAI

    client = OpenAI(base_url="http://localhost:8000/v1", api_key="none")
    with open("talk.mp3", "rb") as file:
        reply = client.audio.transcriptions.create(
            model="whisper-1",
            file=file,
            response_format="verbose_json",
            timestamp_granularities=["segment", "word"],
        )
    print(reply.language, reply.words[0])
transports:
  bash:
  - |
    mstar serve smolvlm_split --tensor-comm-protocol TCP --mooncake-port 9000
triton:
  bash:
  - |
    mstar install triton
    mstar serve smolvlm --frontend triton
    curl localhost:8000/v2/models/smolvlm/generate \
      -d "{\"text_input\": \"What is this?\", \"image\": \"$(base64 -w0 docs/circle.png)\"}"
  - |
    mstar triton init smolvlm models --enable-metrics
    mstar triton init whisper models
    tritonserver --model-repository=models
  - |
    tritonserver --model-repository=model_repository
    cd integrations/triton && python spoken_question.py question.ogg
  - |
    mstar serve pi05 --frontend triton
    cd integrations/triton && python act.py --model pi05_unary "Pick up the cup" 0.1 -0.4 0.0
