"""Says what becomes of each flag of `vllm serve` that Stagewise does not declare itself.

A flag that bears only on speed, memory or logs is ignored with a notice. One that would change answers or security is
refused, unless its value asks for what Stagewise does anyway. docs/from-vllm.md gives the same table in short.
"""

from collections.abc import Mapping
from typing import Final, NamedTuple

from stagewise._arguments.given import OFF, Arity

TENSOR_PARALLEL: Final = "--tensor-parallel-size"
PIPELINE_PARALLEL: Final = "--pipeline-parallel-size"
SPECULATIVE_CONFIG: Final = "--speculative-config"
# vLLM's flags that each stand for one key of that.
SPECULATIVE_KEYS: Final = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
    "--num-speculative-tokens": "num_speculative_tokens",
}
# Our flags that take a JSON object, and so may be given a key at a time, as in `--limit-mm-per-prompt.image 4`.
JSON_FLAGS: Final = "--override-generation-config", "--limit-mm-per-prompt", "--mm-processor-kwargs", SPECULATIVE_CONFIG

ALIASES: Final = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--shutdown-timeout": "--drain-timeout",
    "-O": "--optimization-level",
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": PIPELINE_PARALLEL,
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": SPECULATIVE_CONFIG,
    "-tp": TENSOR_PARALLEL,
}
# vLLM's switches that mean the opposite of one of ours.
OPPOSITES: Final = {
    "--enable-prefix-caching": "--no-enable-prefix-caching",
    "--enable-log-requests": "--disable-log-requests",
}
# For flags that both servers have, our value for each of vLLM's that differs. None drops the flag.
VALUES: Final[dict[str, dict[str, str | None]]] = {
    "--dtype": {"half": "float16", "float": "float32"},
    "--kv-cache-dtype": {"fp8_e4m3": "fp8"},
    "--attention-backend": {"triton_attn": "triton", "triton_mla": "triton", "torch_sdpa": "torch", "cpu_attn": "cpu"},
    "--load-format": dict.fromkeys(("safetensors", "fastsafetensors", "runai_streamer", "bitsandbytes", "hf")),
    "--max-model-len": {"-1": None, "auto": None},
    "--max-num-batched-tokens": {},
    "--speculative-model": {"[ngram]": "ngram"},
    "--quantization": {"bitsandbytes": "int4"}
    | dict.fromkeys(("none", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "mxfp4", "moe_wna16"))
    | dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8", "mxfp8")),
}
# Refused flags that change nothing if they have the same value as another flag.
HARMLESS_IF_EQUAL: Final = {
    "--tokenizer": "--model",
    "--hf-config-path": "--model",
    "--tokenizer-revision": "--revision",
}


class VllmRule(NamedTuple):
    """Says why a flag cannot be honoured, and which of its values may be ignored. Any other value is refused."""

    arity: Arity
    reason: str
    harmless: str  # A regular expression.


_ANY_VALUE: Final = "(?s:.*)"
# vLLM takes each of these as "not set".
_UNSET: Final = r"None|\{\}|\[\]|"


def _ignored(reason: str, switches: str = "", values: str = "", lists: str = "") -> dict[str, VllmRule]:
    """Return rules that ignore the flags. Each argument has the names of those with one arity, without their dashes."""
    names = {Arity.SWITCH: switches, Arity.ONE: values, Arity.LIST: lists}
    return {f"--{name}": VllmRule(arity, reason, _ANY_VALUE) for arity in names for name in names[arity].split()}


def _refused(
    reason: str, switches: str = "", values: str = "", unless: Mapping[str, str] | None = None
) -> dict[str, VllmRule]:
    """Return rules that refuse the flags. `unless` has further flags, each with a pattern for its harmless values."""
    rules = {f"--{name}": VllmRule(Arity.SWITCH, reason, OFF) for name in switches.split()}
    for name, harmless in {**dict.fromkeys(values.split(), _UNSET), **(unless or {})}.items():
        rules[f"--{name}"] = VllmRule(Arity.ONE, reason, harmless)
    return rules


_IGNORED: Final = {
    **_ignored(
        "it is always on",
        switches="""enable-auto-tool-choice enable-chunked-prefill enable-reasoning enable-prompt-tokens-details
        enable-request-id-headers async-scheduling enable-fault-tolerance""",
    ),
    **_ignored(
        "requests are always served by their priority, and then in order of arrival", values="scheduling-policy"
    ),
    **_ignored("code in a model repository never runs", switches="trust-remote-code", values="code-revision"),
    **_ignored(
        "plugins never run, so --tool-call-parser and --reasoning-parser must name built-in parsers",
        values="tool-parser-plugin reasoning-parser-plugin",
    ),
    **_ignored("a request cannot bring its own chat template", switches="trust-request-chat-template"),
    **_ignored("grammars are always enforced by llguidance", values="guided-decoding-backend"),
    **_ignored("a request may ask for up to 20 logprobs", values="max-logprobs"),
    **_ignored(
        "weights are always read from safetensors files, in the same way",
        switches="use-tqdm-on-load allow-deprecated-quantization",
        values="""safetensors-load-strategy safetensors-prefetch-num-threads safetensors-prefetch-block-size
        model-loader-extra-config pt-load-map-location max-parallel-loading-workers model-impl""",
        lists="ignore-patterns",
    ),
    **_ignored(
        "stages talk over gRPC, and each starts its own ranks",
        switches="""disable-custom-all-reduce worker-use-ray engine-use-ray ray-workers-use-nsight dcp-q-replicate
        enable-hc-sp enable-batch-sharded-sampling enable-dbo enable-shm-tensor-arena
        disable-nccl-for-dp-synchronization""",
        values="""distributed-executor-backend master-addr master-port distributed-timeout-seconds
        cpu-distributed-timeout-seconds decode-context-parallel-size prefill-context-parallel-size dcp-comm-backend
        dcp-kv-cache-interleave-size cp-kv-cache-interleave-size shm-tensor-arena-slots shm-tensor-arena-slot-mb
        ubatch-size dbo-decode-token-threshold dbo-prefill-token-threshold dp-sync-interval data-parallel-address
        data-parallel-rpc-port data-parallel-backend data-parallel-supervisor-port dp-supervisor-probe-interval-s
        dp-supervisor-probe-timeout-s dp-supervisor-probe-failure-threshold""",
    ),
    **_ignored(
        "--stage-timeout and --recovery-timeout govern recovery", values="fault-tolerance-config watchdog-config"
    ),
    **_ignored(
        "each rank keeps the experts that it has loaded",
        switches="enable-ep-weight-filter enable-elastic-ep enable-eplb",
        values="all2all-backend elastic-ep-max-dp-size eplb-config expert-placement-strategy",
    ),
    **_ignored(
        "stages are not bound to cores, unless you start them under numactl",
        switches="numa-bind",
        lists="numa-bind-nodes numa-bind-cpus",
    ),
    **_ignored(
        "--kv-cache-tokens and --gpu-memory-utilization set the size of the cache",
        switches="enable-extensible-kv-cache",
        values="kv-cache-memory-bytes num-gpu-blocks-override",
    ),
    **_ignored("the attention backends set the page size", values="block-size mamba-block-size prefix-match-unit"),
    **_ignored(
        "each kind of layer always has its own kind of cache",
        switches="""disable-hybrid-kv-cache-manager use-v2-block-manager kv-sharing-fast-prefill swa-bounded-replay
        enable-mamba-shared-prefix-checkpoint use-replayssm enable-mamba-cache-stochastic-rounding""",
        values="""mamba-cache-mode mamba-cache-dtype mamba-ssm-cache-dtype mamba-cache-philox-rounds
        replayssm-buffer-len""",
    ),
    **_ignored(
        "the prefix cache always uses SHA-256, and evicts its oldest pages",
        values="prefix-caching-hash-algo prefix-cache-retention-interval",
    ),
    **_ignored(
        "preempted requests are recomputed, and the cache stays on the device",
        values="swap-space preemption-mode kv-offloading-size kv-offloading-backend",
    ),
    **_ignored(
        "weights stay on the device, so a larger model needs more stages",
        values="cpu-offload-gb offload-backend offload-group-size offload-num-in-group offload-prefetch-step",
        lists="cpu-offload-params offload-params",
    ),
    **_ignored(
        "the scheduler sizes its steps from measured costs, within --max-num-batched-tokens and --max-num-seqs",
        switches="long-prefill-token-threshold-adaptive scheduler-reserve-full-isl multi-step-stream-outputs",
        values="""max-num-scheduled-tokens max-num-active-seqs long-prefill-token-threshold max-num-partial-prefills
        max-long-partial-prefills watermark prefill-schedule-interval stream-interval num-scheduler-steps
        scheduler-delay-factor num-lookahead-slots performance-mode""",
    ),
    **_ignored("--max-queued-requests bounds the queue", values="max-num-queued-reqs max-num-queued-tokens"),
    **_ignored(
        "look-up chooses how many tokens to search for", values="ngram-prompt-lookup-max ngram-prompt-lookup-min"
    ),
    **_ignored(
        "each stage chooses its own kernels and graphs",
        switches="""enable-flashinfer-autotune monokernel disable-cascade-attn use-fp64-gumbel enable-cumem-allocator
        disable-async-output-proc""",
        values="""max-seq-len-to-capture max-cudagraph-capture-size compilation-config optimization-level
        attention-config kernel-config ir-op-priority moe-backend linear-backend sparse-indexer-topk-backend
        mamba-backend mamba-ssu-algorithm gdn-prefill-backend kda-prefill-backend kda-decode-backend""",
        lists="cudagraph-capture-sizes cuda-graph-sizes",
    ),
    **_ignored(
        "images have no such setting here, and other media are refused",
        switches="""enable-mm-embeds interleave-mm-strings skip-mm-profiling
        mm-device-do-normalize disable-chunked-mm-input disable-mm-preprocessor-cache""",
        values="""media-io-kwargs
        mm-processor-cache-gb mm-processor-cache-type mm-processor-device mm-hasher-algorithm
        mm-shm-cache-max-object-size-mb mm-encoder-tp-mode mm-encoder-attn-backend mm-encoder-attn-dtype
        mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-path mm-encoder-fp8-scale-save-margin mm-tensor-ipc
        mm-ipc-gpu-memory-gb video-pruning-rate video-pruning-method ec-manager-config""",
    ),
    **_ignored("no request can read a local file", values="allowed-local-media-path"),
    **_ignored(
        "there are no LoRA adapters",
        switches="""enable-tower-connector-lora fully-sharded-loras specialize-active-lora
        enable-mixed-moe-lora-format enable-moe-shared-loras""",
        values="max-loras max-lora-rank lora-dtype max-cpu-loras max-lora-cls-labels lora-extra-vocab-size",
        lists="lora-target-modules",
    ),
    **_ignored(
        "there is no sleep mode",
        switches="""enable-sleep-mode sleep-mode-offload-cudagraph enable-nccl-comm-suspend
        checkpoint-prepare-on-startup""",
        values="sleep-mode-backend",
        lists="sleep-preserve-parameter-names",
    ),
    **_ignored(
        "--log-format and --disable-log-requests govern the log, which holds no prompts or replies",
        switches="""disable-uvicorn-access-log enable-log-outputs enable-log-deltas log-error-stack
        aggregate-engine-logging enable-logging-iteration-details jit-monitor-verbose fail-on-environ-validation""",
        values="""uvicorn-log-level log-level logging-config log-config-file max-log-len
        disable-access-log-for-endpoints jit-monitor-mode""",
    ),
    **_ignored(
        "statistics are always in /metrics and /status, and traces always cover each stage",
        switches="""disable-log-stats kv-cache-metrics cudagraph-metrics enable-mfu-metrics enable-per-request-metrics
        enable-server-load-tracking enable-layerwise-nvtx-tracing""",
        values="""show-hidden-metrics-for-version per-request-spec-decode-metrics
        kv-cache-metrics-sample custom-histogram-buckets profiler-config""",
        lists="collect-detailed-traces",
    ),
    **_ignored(
        "the router is one process, with its own limits on requests",
        switches="disable-frontend-multiprocessing",
        values="api-server-count renderer-num-workers h11-max-incomplete-event-size h11-max-header-count",
    ),
    **_ignored(
        "Stagewise has no such route or field",
        switches="""enable-tokenizer-info-endpoint enable-offline-docs enable-flash-late-interaction
        cohere-is-reasoning-model""",
        values="cohere-format fingerprint-mode fingerprint-value",
    ),
    **_ignored("browsers authenticate with the API key, and never with cookies", switches="allow-credentials"),
    **_ignored("the API asks clients for no certificate", values="ssl-ca-certs"),
}

_REFUSED: Final = {
    **_refused(
        "the tokenizer and the config always come from MODEL, so put the ones that you want in its folder",
        switches="skip-tokenizer-init tokens-only",
        values="tokenizer tokenizer-revision hf-config-path",
        unless={"tokenizer-mode": "auto|hf|slow", "config-format": "auto|hf"},
    ),
    **_refused(
        "the model runs as its config.json says, so make the change in a copy of that file",
        switches="disable-sliding-window",
        values="hf-overrides rope-scaling rope-theta quantization-config diffusion-config engram-config",
    ),
    **_refused(
        "--kv-cache-dtype applies to every layer, with no calibration",
        switches="calculate-kv-scales",
        values="kv-cache-dtype-skip-layers quantization-param-path",
    ),
    **_refused(
        "only text generation is served",
        switches="enable-prompt-embeds mm-encoder-only",
        values="pooler-config override-pooler-config",
        unless={"runner": "auto|generate", "task": "auto|generate", "convert": "auto|none"},
    ),
    **_refused(
        "there are no adapters, so merge yours into the checkpoint",
        switches="enable-lora enable-prompt-adapter",
        values="lora-modules default-mm-loras prompt-adapters",
    ),
    **_refused(
        "Stagewise runs no code from elsewhere",
        values="""middleware logits-processors logits-processor-pattern io-processor-plugin model-class-overrides
        scheduler-cls worker-extension-cls tool-server additional-config""",
        unless={"worker-cls": "auto"},
    ),
    **_refused(
        "each request makes this choice, with a field of its own such as chat_template_kwargs or stream_options",
        switches="return-tokens-as-token-ids enable-force-include-usage",
        values="default-chat-template-kwargs",
    ),
    **_refused(
        "the chat template alone decides how a conversation is written, and you can replace it with --chat-template",
        switches="exclude-tools-when-tool-choice-none",
        values="reasoning-config",
        unless={"chat-template-content-format": "auto|string", "response-role": "assistant"},
    ),
    **_refused(
        "grammars are always enforced by llguidance, with the same settings",
        switches="""guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties
        guided-decoding-disable-fallback""",
        unless={"structured-outputs-config": r'\{\s*("backend":\s*"[\w-]+"\s*)?\}'},
    ),
    **_refused(
        "replies have plain samples and raw logprobs, and nothing else from inside the model",
        switches="enable-return-routed-experts return-sampling-mask enable-trace-replay",
        values="watermark-config aux-output-config",
        unless={"logprobs-mode": "raw_logprobs"},
    ),
    **_refused(
        "each other host runs `stagewise node`, and one runs `stagewise router`",
        switches="headless",
        unless={"nnodes": "1", "node-rank": "0"},
    ),
    **_refused(
        "a server holds one copy of the model, so start one for each copy, behind `stagewise gateway`",
        switches="data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb",
        values="data-parallel-rank data-parallel-start-rank",
        unless={"data-parallel-size": "1", "data-parallel-size-local": "1"},
    ),
    **_refused(
        "no cache or weights are exchanged with other servers",
        values="kv-transfer-config kv-events-config ec-transfer-config weight-transfer-config",
    ),
    **_refused("CUDA_VISIBLE_DEVICES chooses the GPUs", values="device-ids"),
    **_refused("the router's own gRPC API is served on --grpc-port", switches="grpc"),
    **_refused(
        "the API has no such setting, so put a reverse proxy in front of it",
        switches="enable-ssl-refresh disable-fastapi-docs",
        values="uds root-path ssl-ciphers",
        unless={"ssl-cert-reqs": "0", "allowed-methods": r'\["\*"\]', "allowed-headers": r'\["\*"\]'},
    ),
}

RULES: Final = _IGNORED | _REFUSED
# Every flag of vLLM's that Typer never sees: those with a rule, and those that `vllm_translation.py` honours itself.
ARITIES: Final = {name: rule.arity for name, rule in RULES.items()} | dict.fromkeys(
    ("--model", "--hf-token", TENSOR_PARALLEL, PIPELINE_PARALLEL, SPECULATIVE_CONFIG, *SPECULATIVE_KEYS), Arity.ONE
)
