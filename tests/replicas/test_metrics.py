"""Reading an engine's /metrics."""

from hypothesis import given
from hypothesis import strategies as st

from prefixgate.replicas.health.probe import EngineMetrics, parse_metrics
from prefixgate.routing.messages import EngineLoad

PAGE = b"""vllm:num_requests_running{engine="0",model_name="a } b"} 3.0
# HELP vllm:num_requests_running 99
vllm:num_requests_running{engine="1",model_name="a } b"} 1.0
vllm:num_requests_waiting 2
vllm:num_requests_waiting_by_reason{reason="capacity"} 2.0
vllm:kv_cache_usage_perc{engine="0"} 0.5
vllm:prompt_tokens_total{engine="0"} 1e+03
vllm:generation_tokens_total{engine="0"} 20.0
vllm:cache_config_info{block_size="16",mamba_block_size="8",kv_cache_size_tokens="None",\
num_gpu_blocks="100"} 1.0
"""


def test_series_are_summed_and_capacity_falls_back_to_each_ranks_share_of_the_blocks():
    metrics = parse_metrics(PAGE)
    assert metrics == EngineMetrics(
        EngineLoad(4, 2, 0.5), 1020, 16, 800, ranks=metrics.ranks, generated=20
    )
    assert {number: load.running for number, load in metrics.ranks.items()} == {0: 3, 1: 1}


def test_tiers_are_read_where_the_engine_tells_of_them():
    asked = b"vllm:prefix_cache_queries_total 9\nvllm:external_prefix_cache_queries_total %d\n"
    tiers = b"""vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="640",tier="0:primary"} 1.0
vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="",tier="1:fs"} 1.0
vllm:prompt_tokens_cached_by_source_total{engine="0",source="device"} 32.0
vllm:prompt_tokens_cached_by_source_total{engine="0",source="p2p"} 1.0
vllm:prompt_tokens_cached_by_source_total{engine="0",source="external_unspecified"} 2.0
"""
    pages = asked % 0, asked % 9, asked % 9 + tiers
    assert [parse_metrics(page).host_tokens for page in pages] == [0, None, 640]
    assert parse_metrics(tiers).hits == {"gpu": 32, "remote": 3}


def test_another_programs_page_says_nothing():
    assert parse_metrics(b"<html>up 1</html>") == EngineMetrics(None, None, None, None)


@given(st.sampled_from([b"NaN", b"+Inf", b"-1", b"1e999", b"7"]) | st.binary(max_size=6))
def test_odd_values_give_no_odd_figures(value):
    load = parse_metrics(PAGE.replace(b"3.0", value).replace(b"0.5", value)).load
    assert load.running >= 1
    assert 0 <= load.kv_usage <= 1
