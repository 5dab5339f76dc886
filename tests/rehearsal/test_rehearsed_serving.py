"""Real `stagewise` processes on several null GPUs, watched from outside while they serve."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import null_device
import psutil
import pytest
from null_device import Record
from real_widths import CONFIGS, UNEVEN

from gpu_models import write_model
from support.processes import Process, Server, wait_for

START_SECONDS = 600  # With a cold cache, the stages compile every candidate on the cores that they share.
# These limits need the same few kernels as rehearse_rank.py.
TWO_RANKS = "-tp 2 --enable-expert-parallel --max-num-batched-tokens 16 --max-num-seqs 4 --max-model-len 4096"
WITH_PREDICTION_LAYER = CONFIGS["Llama-3.1-8B, 2 layers"] | {
    "model_type": "glm4_moe",
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
}


def stage_records(folder, parent):
    """Return the record of each stage that a `serve` or `node` process has started, by the number of its GPU."""
    records = {}
    for child in psutil.Process(parent.process.pid).children():
        command = child.cmdline()
        gpu = int(command[command.index("--device") + 1].removeprefix("cuda:"))
        records[gpu] = Record(folder, child.pid)
    return records


def wait_until_healthy(server):
    server.http.base_url = server.url

    def is_healthy():
        assert server.process.poll() is None, server.output
        return server.http.get("/health").status_code == 200

    wait_for(is_healthy, START_SECONDS)


def send_every_kind_of_request(server):
    """Send prompts of many lengths with each kind of sampling, then one to be scored, and one that gets drafts."""

    def complete(length, options):
        prompt = random.Random(f"{length} {options}").choices(range(1000), k=length)
        return server.complete(prompt, 24, **options)

    requests = [
        (length, options)
        for length in (1, 17, 130, 700, 3000)
        for options in (
            dict(logprobs=None),
            dict(temperature=0.8, top_p=0.9, top_k=40),
            dict(frequency_penalty=0.5, repetition_penalty=1.1, min_p=0.05),
        )
    ]
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = pool.map(lambda request: complete(*request), requests)
        assert [answer["usage"]["completion_tokens"] for answer in answers] == [24] * len(requests)
    assert server.complete([5, 6, 7] * 20, prompt_logprobs=2)["usage"]["completion_tokens"] == 8
    # The null device always samples token 0, so this stream repeats itself and the router soon sends drafts.
    assert server.complete([0] * 40, 200)["usage"]["completion_tokens"] == 200


def assert_serves_cleanly(server, records, meanwhile=lambda: None):
    """Send requests, and check that no stage compiles, waits for its GPU, breaks a rule or touches another GPU."""
    ready = {gpu: (record.counts(), record.log("loaded")) for gpu, record in records.items()}
    send_every_kind_of_request(server)
    meanwhile()
    server.wait_until_idle()
    for gpu, record in records.items():
        counts, loaded = ready[gpu]
        serving = record.counts().since(counts)
        assert record.log("violation") == []
        assert record.counts().gpus == [gpu], record.log("context")
        assert loaded and counts.module_loads > 0  # This shows that a late compile would have been recorded.
        assert record.log("loaded")[len(loaded) :] == []
        assert serving.module_loads == 0
        assert (serving.host_syncs, serving.pageable_copies, serving.captured_launches) == (0, 0, 0)
        assert serving.replays > 0


def test_llama_70b_awq_on_four_gpus(tmp_path):
    """Four RTX 4090s serve with the default settings, which include the kernel check."""
    write_model(tmp_path, CONFIGS["Llama-3.3-70B AWQ"])
    variables = null_device.settings(tmp_path, gpus=4, sm=89) | {"XDG_CACHE_HOME": str(tmp_path)}
    with Server("serve", tmp_path, "--load-format", "dummy", "--max-model-len", 8192, env=variables) as server:
        wait_until_healthy(server)
        records = stage_records(tmp_path, server)
        assert sorted(records) == [0, 1, 2, 3]
        assert_serves_cleanly(server, records)

        for stage in server.status()["stages"]:
            assert stage["kernel_check"]["chosen"], json.dumps(stage)
            assert stage["kernel_check"]["rejections"] == []
        metrics = server.http.get("/metrics").text
        assert re.search(r"^vllm:spec_decode_num_draft_tokens_total\S* [1-9]", metrics, re.MULTILINE)
        assert Record(tmp_path, server.process.pid).counts().gpus == []


@pytest.mark.parametrize("drafter", ["draft model", "prediction layer"])
def test_a_drafter_compiles_nothing_while_it_serves(tmp_path, drafter):
    write_model(tmp_path, CONFIGS["Llama-3.1-8B, 2 layers"] if drafter == "draft model" else WITH_PREDICTION_LAYER)
    flags = "--load-format", "dummy", "--speculative-model", tmp_path if drafter == "draft model" else "mtp"
    limits = "--kernel-check", "off", "--max-num-batched-tokens", 16, "--max-num-seqs", 4, "--max-model-len", 4096
    with Server("serve", tmp_path, *flags, *limits, env=null_device.settings(tmp_path, gpus=1)) as server:
        wait_until_healthy(server)
        (record,) = stage_records(tmp_path, server).values()
        counts, loaded = record.counts(), record.log("loaded")
        server.complete([5], 24, temperature=0.8, top_p=0.9)  # Look-up has nothing to go on here at first.
        send_every_kind_of_request(server)
        assert server.status()["speculation"]["drafter"] == drafter
        assert (record.log("violation"), record.log("loaded")[len(loaded) :]) == ([], [])
        serving = record.counts().since(counts)
        assert serving.captured_launches == 0
        assert serving.pageable_copies > 0  # The host reads each guess, so this shows that there were some.


@pytest.mark.xdist_group("Llama 8B")
def test_a_node_with_metrics_keeps_each_stage_on_its_gpu(tmp_path):
    write_model(tmp_path, CONFIGS["Llama-3.1-8B, 2 layers"])
    variables = null_device.settings(tmp_path, gpus=2)
    flags = "--listen", "127.0.0.1:0", "--metrics-port", 0, "--kernel-check", "off"
    with Process("node", *flags, env=variables) as node:
        addresses = [node.said(rf"listening on (\S+) \(cuda:{gpu}\)")[1] for gpu in range(2)]
        urls = re.findall(r"Metrics at (\S+)", node.output)
        assert len(urls) == 2

        def scrape():
            for url in urls:
                assert 'stagewise_stage_memory_bytes{kind="free"}' in httpx.get(url, trust_env=False).text

        # GPU 1 comes first, so that it has the thread that sends activations onward.
        ring = ",".join(reversed(addresses))
        with Server("router", tmp_path, "--stage", ring, "--load-format", "dummy", env=variables) as server:
            wait_until_healthy(server)
            assert_serves_cleanly(server, stage_records(tmp_path, node), scrape)


def serve_on_two_ranks(folder, device):
    write_model(folder, UNEVEN)
    flags = "--device", device, "--load-format", "dummy", "--kernel-check", "off", *TWO_RANKS.split()
    return Server("serve", folder, *flags, env=null_device.settings(folder, gpus=2))


@pytest.mark.xdist_group("ranks")
def test_two_ranks_on_two_gpus_make_the_same_collectives(tmp_path):
    with serve_on_two_ranks(tmp_path, "cuda") as server:
        wait_until_healthy(server)
        records = stage_records(tmp_path, server)
        assert [(stage["collectives"], stage["graphs"]) for stage in server.status()["stages"]] == [("nccl", True)]
        assert_serves_cleanly(server, records)
        # Nothing on the null device makes rank 0 wait, so rank 1 may still be some steps behind.
        wait_for(lambda: records[0].log("collective") == records[1].log("collective"))
        assert {each.split()[0] for each in records[1].log("collective")} == {"launched", "captured", "replayed"}


@pytest.mark.xdist_group("ranks")
def test_two_ranks_on_one_gpu_serve_over_gloo(tmp_path):
    with serve_on_two_ranks(tmp_path, "cuda:0") as server:
        wait_until_healthy(server)
        assert server.complete([5, 6, 7] * 20, prompt_logprobs=2)["usage"]["completion_tokens"] == 8
        (stage,) = server.status()["stages"]
        assert (stage["collectives"], stage["kernels"], stage["graphs"]) == ("gloo", "triton", False)
        records = [Record(tmp_path, child.pid) for child in psutil.Process(server.process.pid).children()]
        assert [record.log("violation") for record in records] == [[], []]
        assert [record.counts().gpus for record in records] == [[0], [0]]
