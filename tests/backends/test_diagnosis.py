import gzip
import subprocess

import pytest

from gatelab.backends.servers.diagnosis import diagnose
from gatelab.backends.servers.signatures import signatures
from support import GATELAB, ROOT

KNOWN = signatures(ROOT)
LINES = {
    "nvfp4-expert-scales": "KeyError: 'layers.0.experts.0.down_proj.input_scale'",
    "architecture-unknown-to-vllm": "has model type `gemma4` but Transformers does not recognize this architecture.",
    "nvfp4-moe-kernel": "NotImplementedError: No NvFp4 MoE backend supports the deployment configuration.",
    "no-nvfp4-kernel": "ValueError: Forced NVFP4 kernel MarlinNvFp4LinearKernel is not supported: Marlin FP4",
    "processor-files-missing": "OSError: /merged does not appear to have a file named preprocessor_config.json.",
    "gpu-memory-taken": "Free memory on device 0 (9/119 GiB) on startup is less than desired GPU memory utilization",
    "no-memory-for-cache": "ValueError: No available memory for the cache blocks.",
    "context-outgrows-cache": "(8 GiB KV cache is needed, which is larger than the available KV cache memory (2 GiB). "
    "Based on the available memory, the estimated maximum model length is 31744.",
    "context-outgrows-cache-unestimated": "KV cache is needed, which is larger than the available KV cache memory",
    "image-budget": "Chunked MM input disabled but max_tokens_per_mm_item (2496) is larger than max_num_batched_tokens",
    "lora-rank": "ValueError: LoRA rank 32 is greater than max_lora_rank 16.",
    "no-bf16": "ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0.",
    "wrong-cuda-wheel": "ImportError: libcudart.so.12: cannot open shared object file",
    "old-ptxas": "ptxas fatal : Value 'sm_121a' is not defined for option 'gpu-name'",
    "serve-said-twice": "vllm: error: unrecognized arguments: serve org/model",
    "old-fp4-kernels": "RuntimeError: Failed to run cutlass FP4 gemm on sm120.",
    "wrong-quantization-flag": "Quantization method specified in the model config (modelopt) does not match the",
    "context-beyond-model": "User-specified max_model_len (9000) is greater than the derived max_model_len",
    "no-device": "RuntimeError: Failed to infer device type",
    "no-chat-template": "ValueError: default chat template is no longer allowed",
    "cuda-out-of-memory": "torch.OutOfMemoryError: CUDA out of memory.",
    "no-container-toolkit": 'Error response from daemon: could not select device driver "" with capabilities: [[gpu]]',
    "no-cdi-devices": "Error: setting up CDI devices: unresolvable CDI devices nvidia.com/gpu=0",
    "driver-too-old": "nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0, please update",
    "gpu-taken-from-container": "Failed to initialize NVML: Unknown Error",
    "oom-killed": "[gatelab] The container x ended with exit code 137; OOM-killed: yes; image digest y.",
    "killed": "[gatelab] It ended with signal 9.",
    "image-not-pulled": "Error response from daemon: manifest unknown",
    "program-not-in-image": 'exec: "vllm": executable file not found in $PATH',
    "wrong-processor": "exec /start.sh: exec format error",
    "architecture-unknown-to-llama-cpp": "error loading model architecture: unknown model architecture: 'gemma4'",
    "llama-cpp-out-of-memory": "allocating 9000 MiB on device 0: cudaMalloc failed: out of memory",
    "prompt-outgrows-slot": "request (3000 tokens) exceeds the available context size (2048 tokens)",
    "shared-cache-full": "error: Context size has been exceeded.",
    "gguf-cut-short": "tensor 'blk.1' data is not within the file bounds, model is corrupted or incomplete",
    "tokenizer-unknown-to-converter": "NotImplementedError: BPE pre-tokenizer was not recognized",
    "architecture-unknown-to-converter": "ERROR:hf-to-gguf:Model NewForCausalLM is not supported",
    "old-ollama": "Error: pull model manifest: 412:",
    "gated": "Error: pull model manifest: 401",
    "port-in-use": "couldn't bind HTTP server socket, hostname: 127.0.0.1, port: 8080",
    "llama-cpp-without-gpu": "no usable GPU found, --gpu-layers option will be ignored",
    "thinking-used-the-budget": '{"choices":[{"message":{"content":null},"finish_reason":"length"}]}',
    "unknown-flag": "error: invalid argument: --nonsense",
    "program-not-started": "[gatelab] /opt/llama-server could not be started: No such file or directory.",
    "disk-full": "OSError: [Errno 28] No space left on device",
    "silent-model": "[gatelab] It loaded, but its first generation was empty.",
    "start-timed-out": "[gatelab] It was not ready after 900 s.",
}


def as_vllm_logs_it(line):
    prefix = "\x1b[1;36m(EngineCore pid=86)\x1b[0;0m ERROR 06-01 13:18:12 [core.py:1341] "
    wrapper = "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above."
    return "\n".join(["INFO 06-01 13:18:00 [api.py:1] Loading", f"{prefix}Traceback:", prefix + line, wrapper])


@pytest.mark.parametrize("name", KNOWN.known)
def test_each_signature_is_found_behind_the_wrapper(name):
    found = diagnose(as_vllm_logs_it(LINES[name]), KNOWN)
    assert (found.signature, found.line, found.line_number) == (name, LINES[name], 3)
    assert "{" not in found.cause + found.remedy.replace("{ ", "")


def test_an_unknown_failure_says_so_and_shows_the_likeliest_line():
    found = diagnose(as_vllm_logs_it("AttributeError: 'Gate' has no attribute 'hinge'"), KNOWN)
    assert (found.signature, found.line) == (None, "AttributeError: 'Gate' has no attribute 'hinge'")
    assert "unknown" in found.cause


def test_a_harmless_warning_is_not_taken_for_the_cause():
    found = diagnose("warning: no usable GPU found, --gpu-layers option will be ignored\nerror: the hinge broke", KNOWN)
    assert (found.signature, found.line) == (None, "error: the hinge broke")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_command_takes_a_users_own_signature(lab, encoding):
    lab.write("signatures.toml", "[hinge]\npatterns = 'hinge (?P<n>\\d+)'\ncause = 'Hinge {n}.'\nremedy = 'Oil it.'")
    (lab.root / "server.log").write_text("starting\r\nerror: hinge 7 \x1b[2Jstuck\r\n", encoding=encoding)
    assert (
        lab("diagnose", lab.root / "server.log").out
        == "Cause: Hinge 7.\nLog line: error: hinge 7 stuck\nRemedy: Oil it.\n"
    )


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("[disk-full]\npatterns = '(open'\ncause = 'c'\nremedy = 'r'", "[disk-full]: patterns"),
        ("[hinge]\npatterns = 'x{99999999999999999999}'\ncause = 'c'\nremedy = 'r'", "not a regular expression"),
        ("[hinge]\npatterns = 'hinge'\ncause = ''\nremedy = 'r'", "[hinge]: cause"),
        ("patterns = 'no table'", "A signature is a table"),
        ('[hinge]\npatterns = "\\d"', "is not valid TOML"),
    ],
)
def test_a_bad_file_of_signatures_is_reported_and_hides_nothing(lab, written, said):
    lab.write("signatures.toml", written)
    lab.write("server.log", LINES["disk-full"])
    out = lab("diagnose", lab.root / "server.log").out
    assert out.startswith("Cause: The disk is full.") and said in out.partition("\nWarning: ")[2]


def test_a_log_and_a_signature_may_be_pasted_from_a_web_page(lab):
    lab.write(
        "signatures.toml", "[hinge]\npatterns = 'hinge stuck'\ncause = 'It is.'\nremedy = 'Oil.'".replace(" ", "\xa0")
    )
    for log, name in (("hinge stuck", "hinge"), (LINES["lora-rank"].replace(" ", "\xa0"), "lora-rank")):
        assert diagnose(log, signatures(lab.root)).signature == name


def test_doctor_reports_a_bad_file_of_signatures(lab):
    lab.write("signatures.toml", "[hinge")
    (problem,) = lab("doctor", "--json").json["problems"]
    assert "signatures.toml is not valid TOML" in problem


@pytest.mark.timeout(60)
def test_no_signature_is_slow_on_a_long_line():
    """A search that is quadratic would take many minutes over any one of these."""
    starts = ["x", "gguf_init_from_", "Model architectures [", '"content":""', '"finish_reason":"length', "[gatelab] "]
    log = "\n".join([*(start * (1_000_000 // len(start)) for start in starts), LINES["disk-full"]])
    assert diagnose(log, KNOWN).signature == "disk-full"


@pytest.mark.parametrize(
    "stamp",
    [
        "2026-06-01T13:18:12.123456789Z ",
        "2026-06-01T13:18:12.1+02:00 stderr F ",
        "[2026-06-01 13:18:12] ",
        "2026-06-01 13:18:12,345 - ",
        "Jun  1 13:18:12 spark vllm[123]: ",
        "vllm-1  | ",
    ],
)
def test_a_time_before_each_line_changes_nothing(stamp):
    cause = "AttributeError: 'Gate' has no attribute 'hinge'"
    log = as_vllm_logs_it(cause) + "\n    raise error from None\nwarning: an error on the way down"
    found = diagnose("\n".join(stamp + line for line in log.splitlines()), KNOWN)
    assert (found.line, found.line_number) == (cause, 3)


SERVING = 'INFO:     127.0.0.1:5 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'


@pytest.mark.parametrize("early", ["ValueError: a bad request", LINES["cuda-out-of-memory"]])
@pytest.mark.parametrize("last", ["Segmentation fault (core dumped)", "Killed", "failed to oil the hinge"])
def test_an_error_that_was_long_recovered_from_is_not_the_cause(early, last):
    found = diagnose(f"{early}\n{SERVING * 200}{last}", KNOWN)
    assert (found.signature, found.line, len(found.also)) == (None, last, int("CUDA" in early))


def test_an_error_is_the_cause_though_one_more_request_was_answered():
    log = f"{SERVING * 200}AttributeError: hinge\n{SERVING}EngineDeadError: See stack trace (above) for the root cause."
    assert diagnose(log, KNOWN).line == "AttributeError: hinge"


def test_a_log_may_be_a_pipe_or_gzipped(lab):
    packed = gzip.compress(LINES["disk-full"].encode())
    (lab.root / "log.gz").write_bytes(packed)
    for given in ("log.gz", "<(zcat log.gz)", "- < log.gz"):
        ended = subprocess.run(["bash", "-c", f"{GATELAB} diagnose {given}"], cwd=lab.root, capture_output=True)
        assert ended.stdout.startswith(b"Cause: The disk is full."), ended
    (lab.root / "log.gz").write_bytes(packed[:-10])
    assert "cannot be read" in lab.refused("diagnose", lab.root / "log.gz")
