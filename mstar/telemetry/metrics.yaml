# Every metric family. Each also has the label `model_name`, and the prefix `mstar_`.

requests_total:
  kind: counter
  labels: [output_modalities, outcome]
  description: Requests that ended, by how they ended.
requests_in_flight:
  kind: gauge
  description: Requests that were submitted and have not ended.
http_refusals_total:
  kind: counter
  labels: [route, status]
  description: HTTP requests turned away unsubmitted.
ignored_hints_total:
  kind: counter
  labels: [field]
  description: Hints in requests that the model could not follow.
e2e_request_latency_seconds:
  kind: histogram
  labels: [output_modalities]
  description: Submission to the end of a good reply.
  buckets: &request_seconds
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500,
     1000]
time_to_first_output_seconds:
  kind: histogram
  labels: [output_modalities]
  description: Submission to the first chunk.
  buckets: *request_seconds
time_to_first_chunk_seconds:
  kind: histogram
  labels: [modality]
  description: Submission to each modality's start.
  buckets: *request_seconds
request_preprocess_seconds:
  kind: histogram
  labels: [output_modalities]
  description: Submission to the end of preprocessing.
  buckets: *request_seconds
request_queue_seconds:
  kind: histogram
  labels: [output_modalities]
  description: The wait for a place among running requests.
  buckets: *request_seconds
request_engine_seconds:
  kind: histogram
  labels: [output_modalities]
  description: Dispatch to the workers' last output.
  buckets: *request_seconds
request_delivery_seconds:
  kind: histogram
  labels: [output_modalities]
  description: The workers' last output to the reply's end.
  buckets: *request_seconds
output_chunks_total:
  kind: counter
  labels: [modality]
  description: Chunks handed to the frontend.
output_bytes_total:
  kind: counter
  labels: [modality]
  description: Bytes in those chunks.
output_audio_seconds_total:
  kind: counter
  description: Seconds of audio in those chunks.
data_worker_queue_depth:
  kind: gauge
  description: Requests that wait for a preprocessing thread.
data_worker_preprocess_seconds:
  kind: histogram
  labels: [input_modalities]
  description: Preprocessing, without the wait for it.
  buckets: *request_seconds
data_worker_preprocess_failures_total:
  kind: counter
  labels: [input_modalities]
  description: Requests that failed preprocessing.
upload_size_bytes:
  kind: histogram
  labels: [modality]
  description: The size of each submitted file.
  buckets:
    [1024, 4096, 16384, 65536, 262144, 1048576, 4194304, 16777216, 67108864, 268435456, 1073741824]
conductor_requests:
  kind: gauge
  labels: [state]
  description: Requests that are waiting, running or draining.
conductor_status_age_seconds:
  kind: gauge
  description: The age of the oldest worker's latest report.
replica_restarts_total:
  kind: counter
  description: Restarts of a replica that died, froze or failed to start again.
workers_down:
  kind: gauge
  description: Workers that take no requests until their replica has restarted.
component_in_flight:
  kind: gauge
  labels: [component]
  description: Requests with an unfinished call on the node.
component_pending_steps:
  kind: gauge
  labels: [component]
  description: Requests that could step, and wait to.
step_seconds:
  kind: histogram
  labels: [component, graph_walk]
  description: The time that a step kept its worker.
  buckets:
    [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.0035, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1,
     0.25, 0.5, 1, 2.5, 5, 10, 30]
batch_size:
  kind: histogram
  labels: [component, graph_walk]
  description: Rows in a step.
  buckets:
    [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
kv_pages_total:
  kind: gauge
  labels: [component, resource]
  description: Pages in the cache.
kv_pages_used:
  kind: gauge
  labels: [component, resource]
  description: Pages that requests or the prefix cache hold.
kv_pages_cached:
  kind: gauge
  labels: [component, resource]
  description: Pages that the prefix cache can find.
prefix_cache_query_tokens_total:
  kind: counter
  labels: [component]
  description: Prompt tokens looked up.
prefix_cache_hit_tokens_total:
  kind: counter
  labels: [component]
  description: Prompt tokens found.
transfers_total:
  kind: counter
  labels: [src, dst, transport]
  description: Tensors read from another process.
transfer_bytes_total:
  kind: counter
  labels: [src, dst, transport]
  description: Bytes in those tensors.
transfer_seconds:
  kind: histogram
  labels: [src, dst, transport]
  description: The reader's time per message.
  buckets:
    [0.00001, 0.000025, 0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05,
     0.1, 0.25, 0.5, 1]
