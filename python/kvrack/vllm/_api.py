"""The parts of vLLM that kvrack relies on, and the check that a vLLM has them all.

The check reads vLLM's source, since importing a worker would load CUDA in the wrong process.
`scripts/vllm-api-diff.py` compares the same parts between two releases, so this file imports
nothing but the standard library.
"""

import re
from pathlib import Path

OLDEST, NEWEST = (0, 32), (0, 36)

Table = dict[str, str]
"""For each `path/of/file.py:Class`, the names that are needed of it. With no class, the file's."""

_CONNECTORS = "distributed/kv_transfer/kv_connector/"
_MANAGERS = "v1/core/single_type_kv_cache_manager.py:"
_SPECS = "v1/kv_cache_interface.py:"

_IN_ALL: Table = {
    "config/attention.py:AttentionConfig": "use_non_causal",
    "config/ec_transfer.py:ECTransferConfig": "is_ec_consumer",
    "config/kv_transfer.py:KVTransferConfig": "is_kv_consumer kv_load_failure_policy",
    "config/model.py:ModelConfig": "is_diffusion is_moe is_prefix_caching_supported pooler_config",
    "config/parallel.py:ParallelConfig": """cp_kv_cache_interleave_size enable_ep_weight_filter
        decode_context_parallel_size local_world_size prefill_context_parallel_size worker_cls""",
    "config/vllm.py:VllmConfig": "num_prefill_lookahead_tokens quant_config weight_transfer_config",
    _CONNECTORS + "factory.py:KVConnectorFactory": "register_connector",
    _CONNECTORS + "utils.py:": "get_current_attn_backends",
    _CONNECTORS + "v1/base.py:": "KVConnectorMetadata KVConnectorWorkerMetadata",
    _CONNECTORS + "v1/base.py:KVConnectorBase_V1": """bind_connector_metadata
        bind_kv_cache_manager build_connector_meta
        build_connector_worker_meta build_kv_connector_stats build_prom_metrics
        get_block_ids_with_load_errors get_kv_connector_stats get_num_new_matched_tokens
        get_transfer_results handle_preemptions
        has_pending_block_frees has_pending_push_work on_new_request register_kv_caches
        request_finished requires_kv_delivery reset_cache save_kv_layer shutdown start_load_kv
        update_connector_output update_state_after_alloc wait_for_layer_load wait_for_save""",
    _CONNECTORS + "v1/base.py:KVConnectorTransferResults": "failed_recving finished_recving",
    _CONNECTORS + "v1/base.py:SupportsHMA": "request_finished_all_groups",
    _CONNECTORS + "v1/metrics.py:KVConnectorPromMetrics": "_counter_cls per_engine_labelvalues",
    _CONNECTORS + "v1/metrics.py:KVConnectorStats": "aggregate is_empty reduce reset",
    "distributed/kv_events.py:": "AllBlocksCleared BlockRemoved BlockStored KVEventBatch",
    "distributed/parallel_state.py:": "get_node_count",
    "engine/arg_utils.py:EngineArgs": "create_engine_config enable_prefix_caching",
    "lora/request.py:LoRARequest": "load_inplace lora_int_id lora_name lora_path",
    "lora/worker_manager.py:WorkerLoRAManager": "_load_adapter list_adapters",
    "model_executor/layers/attention/attention.py:Attention": "num_kv_heads",
    "model_executor/layers/linear.py:ColumnParallelLinear": "output_partition_sizes",
    "model_executor/layers/linear.py:LinearBase": "quant_config",
    "model_executor/layers/linear.py:QKVParallelLinear": "num_kv_head_replicas total_num_kv_heads",
    "model_executor/model_loader/base_loader.py:BaseModelLoader": "load_model load_weights",
    "multimodal/inputs.py:MultiModalFeatureSpec": "data identifier mm_position modality",
    "v1/core/block_pool.py:BlockPool": "blocks free_blocks hash_block_size touch",
    "v1/core/encoder_cache_manager.py:EncoderCacheManager": "cached",
    "v1/core/kv_cache_manager.py:KVCacheManager": """block_pool coordinator free get_blocks
        kv_cache_event_metadata""",
    "v1/core/kv_cache_coordinator.py:KVCacheCoordinator": """enable_partial_hash_hits
        single_type_managers""",
    "v1/core/kv_cache_utils.py:": """generate_block_hash_extra_keys maybe_convert_block_hash
        resolve_block_hashes to_event_extra_keys""",
    "v1/core/kv_cache_utils.py:KVCacheBlock": "block_hash block_hash_num_tokens",
    "v1/core/sched/output.py:KVConnectorBlockState": "boundary_state_offloads",
    "v1/core/sched/output.py:SchedulerOutput": "kv_connector_block_state preempted_req_ids",
    "v1/core/sched/scheduler.py:Scheduler": """_handle_failed_recving _handle_invalid_blocks
        defer_block_free deferred_frees encoder_cache_manager kv_event_publisher requests
        running""",
    "v1/engine/core.py:EngineCore": """_initialize_kv_caches _reset_caches add_lora collective_rpc
        model_executor preprocess_add_request remove_lora reset_encoder_cache reset_prefix_cache
        wake_up""",
    _SPECS + "KVCacheConfig": "prefix_cacheable_group_ids",
    _SPECS + "MambaSpec": "tp_replicated",
    "v1/request.py:Request": """_all_token_ids block_hashes cache_salt num_in_flight_tokens
        num_preemptions num_prompt_tokens prompt_embeds prompt_is_token_ids resumable
        shared_prefix_boundary update_block_hashes""",
    "v1/worker/gpu_worker.py:Worker": """discard finish_weight_update get_draft_model get_model
        reload_weights sleep start_draft_weight_update start_weight_update update_weights""",
    "v1/worker/worker_base.py:WorkerBase": "synchronize_device",
    "v1/worker/worker_base.py:WorkerWrapperBase": "init_device",
}

# Parts that vLLM has moved. It must have all of one table in each list. The newest comes first.
_MOVED: list[list[Table]] = [
    [
        {
            _SPECS + "KVCacheGroup": "dcp_sharded kv_cache_specs manager_cls manager_config",
            _MANAGERS + "ChunkedLocalAttentionManager.Params": "attention_chunk_size",
            _MANAGERS + "MambaManager.Params": "enable_prefix_caching",
            _MANAGERS + "SlidingWindowManager.Params": "extra_retained_tokens sliding_window",
        },
        {
            _SPECS + "KVCacheGroupSpec": "kv_cache_spec layer_names",
            _SPECS + "ChunkedLocalAttentionSpec": "attention_chunk_size",
            _SPECS + "FullAttentionSpec": "non_causal",
            _SPECS + "MambaSpec": "mamba_cache_mode",
            _SPECS + "SlidingWindowSpec": "extra_retained_tokens sliding_window",
        },
    ],
    [
        {"v1/request.py:Request": "skip_reading_external_kv"},
        {"v1/request.py:Request": "skip_reading_prefix_cache"},
    ],
]

TABLES = [_IN_ALL, *(table for choices in _MOVED for table in choices)]


def missing(package: Path) -> list[str]:
    """What the vLLM in this folder lacks."""
    names = _missing(package, _IN_ALL)
    for choices in _MOVED:
        closest = min((_missing(package, table) for table in choices), key=len)
        names += closest
    return names


def _missing(package: Path, table: Table) -> list[str]:
    return [
        full_name(place, name)
        for place, names in table.items()
        for name in sorted(set(names.split()) - _defined(package, place))
    ]


def _defined(package: Path, place: str) -> set[str]:
    """It goes by indentation, since parsing these files would add half a second to each start."""
    file, _, classes = place.partition(":")
    path, indent = package / file, ""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    for name in filter(None, classes.split(".")):
        _, *after = re.split(rf"\n{indent}class {name}\b", text, maxsplit=1)
        text = re.split(rf"\n{indent}(?:class|def) ", "".join(after), maxsplit=1)[0]
        indent += "    "
    members = re.findall(rf"\n{indent}(?:(?:class|def) (\w+)|(\w+)(?::| =))", text)
    attributes = re.findall(r"self\.(\w+)(?::| =) ", text)
    return {*attributes, *(name for pair in members for name in pair)}


def full_name(place: str, name: str) -> str:
    file, _, classes = place.partition(":")
    parts = ["vllm", *file.removesuffix(".py").split("/"), classes, name]
    return ".".join(filter(None, parts))
