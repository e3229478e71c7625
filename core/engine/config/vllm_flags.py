"""vLLM's options that the engine does not have. Each is noted in one line, or refused if ignoring it would mislead.

In the tables, `name` is a switch, `name=` takes a value and `name+` takes several. Values after `=` are those that
ask for what the engine does anyway.
"""

import re
from typing import Any, NamedTuple

from engine.utils.console import log
from engine.utils.errors import EngineError

NOTED = {
    "no code from a checkpoint is ever run": "trust_remote_code code_revision=",
    "long prompts are always read in chunks": "enable_chunked_prefill",
    "a preempted request is computed again, and the cache stays on the GPU": """
        swap_space= preemption_mode= kv_offloading_size= kv_offloading_backend=""",
    "each kernel is picked for the card and the shape": """
        attention_backend= attention_config= kernel_config= moe_backend= linear_backend= mamba_backend=
        mamba_prefill_backend= mamba_ssu_algorithm= gdn_prefill_backend= kda_prefill_backend= kda_decode_backend=
        sparse_indexer_topk_backend= ir_op_priority= enable_flashinfer_autotune monokernel disable_cascade_attn
        model_impl= use_fp64_gumbel performance_mode= additional_config=""",
    "there is no torch.compile, and graphs are captured for a fixed set of sizes": """
        compilation_config= optimization_level= cudagraph_capture_sizes+ cuda_graph_sizes+ max_cudagraph_capture_size=
        max_seq_len_to_capture=""",
    "steps always overlap, and are sized by --max-num-seqs and --max-num-batched-tokens alone": """
        async_scheduling async_scheduling_depth= num_scheduler_steps= disable_async_output_proc
        max_num_scheduled_tokens= max_num_active_seqs= max_num_partial_prefills= max_long_partial_prefills=
        long_prefill_token_threshold= long_prefill_token_threshold_adaptive pp_microbatch_min_tokens=
        scheduler_reserve_full_isl watermark= prefill_schedule_interval= cache_aware_admission_window=
        cache_aware_admission_threshold= stream_interval= enable_dbo ubatch_size= dbo_schedule=
        dbo_decode_token_threshold= dbo_prefill_token_threshold=""",
    "a request's priority always counts": "scheduling_policy=",
    "the cache has one design, with pages and recurrent states in separate pools": """
        prefix_caching_hash_algo= prefix_cache_retention_interval= prefix_match_unit= enable_extensible_kv_cache
        disable_hybrid_kv_cache_manager use_v2_block_manager kv_sharing_fast_prefill swa_bounded_replay
        disable_sliding_window mamba_cache_mode= mamba_cache_dtype= mamba_ssm_cache_dtype= mamba_block_size=
        mamba_cache_philox_rounds= enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint
        use_replayssm replayssm_buffer_len= enable_cumem_allocator""",
    "the engine starts, places and connects its own ranks, with --nnodes for several hosts": """
        distributed_executor_backend= data_parallel_backend= data_parallel_coordinator_startup_timeout_seconds=
        cpu_distributed_timeout_seconds= disable_custom_all_reduce all2all_backend= dp_sync_interval=
        disable_nccl_for_dp_synchronization enable_eplb eplb_config= expert_placement_strategy= enable_hc_sp
        enable_ep_weight_filter enable_batch_sharded_sampling enable_shm_tensor_arena numa_bind numa_bind_nodes+
        numa_bind_cpus+ api_server_count= renderer_num_workers= disable_frontend_multiprocessing watchdog_config=""",
    "checkpoints are read one way, as config.json and safetensors": """
        tokenizer_mode= config_format= safetensors_load_strategy= safetensors_prefetch_num_threads=
        safetensors_prefetch_block_size= shuffle_safetensors_files model_loader_extra_config= ignore_patterns+
        pt_load_map_location= max_parallel_loading_workers= use_tqdm_on_load allow_deprecated_quantization""",
    "only text is served": """
        language_model_only limit_mm_per_prompt= allowed_local_media_path= allowed_media_domains+ media_io_kwargs=
        enable_mm_embeds interleave_mm_strings skip_mm_profiling disable_chunked_mm_input encoder_cache_size=
        disable_mm_preprocessor_cache trust_request_mm_kwargs video_pruning_rate= video_pruning_method=
        mm_processor_kwargs= mm_processor_cache_gb= mm_processor_cache_type= mm_processor_device= mm_hasher_algorithm=
        mm_shm_cache_max_object_size_mb= mm_shm_cache_buffer_name= mm_tensor_ipc= mm_ipc_gpu_memory_gb=
        mm_device_do_normalize mm_encoder_tp_mode= mm_encoder_attn_backend= mm_encoder_attn_dtype=
        mm_encoder_fp8_scale_path= mm_encoder_fp8_scale_save_path= mm_encoder_fp8_scale_save_margin=""",
    "structured output always uses llguidance": "guided_decoding_backend=",
    "it is always on": """
        enable_reasoning enable_prompt_tokens_details enable_server_load_tracking
        exclude_tools_when_tool_choice_none""",
    "requests and replies are never logged": """
        enable_log_requests disable_log_requests enable_log_outputs enable_log_deltas max_log_len=
        disable_uvicorn_access_log disable_access_log_for_endpoints=""",
    "the log has one level and one format": """
        log_level= uvicorn_log_level= logging_config= log_config_file= log_error_stack aggregate_engine_logging
        enable_logging_iteration_details jit_monitor_mode= jit_monitor_verbose fail_on_environ_validation""",
    "the metrics are a fixed set, and there are no traces or profiles": """
        otlp_traces_endpoint= collect_detailed_traces+ show_hidden_metrics_for_version= custom_histogram_buckets=
        kv_cache_metrics kv_cache_metrics_sample= cudagraph_metrics enable_mfu_metrics enable_per_request_metrics
        per_request_spec_decode_metrics= enable_layerwise_nvtx_tracing profiler_config= ray_workers_use_nsight""",
    "the server has no such extra": """
        enable_offline_docs enable_tokenizer_info_endpoint enable_flash_late_interaction sse_keep_alive_interval=
        fingerprint_mode= fingerprint_value= cohere_format= cohere_is_reasoning_model""",
}

REFUSED = {
    "Drafts come from ngram or mtp, and never from another model": "spec_model=",
    "LoRA adapters are not supported; merge them into the weights": """
        enable_lora lora_modules+ max_loras= max_cpu_loras= max_lora_rank= max_expert_lora_rank= lora_dtype=
        fully_sharded_loras lora_split_k_reduction= lora_target_modules+ default_mm_loras= specialize_active_lora
        enable_tower_connector_lora enable_lora_embedding_modules enable_mixed_moe_lora_format enable_moe_shared_loras
        max_lora_cls_labels=""",
    "The engine only generates text from tokens": """
        runner=auto|generate task=auto|generate convert=auto|none pooler_config= mm_encoder_only diffusion_config=
        enable_prompt_embeds enable_return_routed_experts return_sampling_mask aux_output_config= engram_config=
        enable_trace_replay""",
    "Sampling and logprobs cannot be changed in this way": """
        logprobs_mode=raw_logprobs masked_token_ids+ watermark_config= structured_outputs_config= reasoning_config=
        tool_strict_level=auto""",
    "vLLM's extensions do not load here; see docs/plugins.md for the engine's own": """
        logits_processors+ logits_processor_pattern= tool_parser_plugin= reasoning_parser_plugin= io_processor_plugin=
        middleware= worker_cls=auto worker_extension_cls= scheduler_cls= model_class_overrides= tool_server=""",
    "The model's settings come from its config.json, which --hf-overrides can change": """
        rope_scaling= rope_theta= hf_config_path= quantization_config=""",
    "--kv-cache-dtype applies to every layer, with the checkpoint's scales": """
        calculate_kv_scales kv_cache_dtype_skip_layers+ override_attention_dtype=""",
    "The weights stay on the GPUs and never change": """
        cpu_offload_gb=0 cpu_offload_params+ offload_backend=auto offload_group_size=0 offload_num_in_group=
        offload_prefetch_step= offload_params+ enable_sleep_mode sleep_mode_backend= sleep_mode_offload_cudagraph
        sleep_preserve_parameter_names+ enable_nccl_comm_suspend checkpoint_prepare_on_startup
        weight_transfer_config=""",
    "Caches are not shared between servers": """
        kv_transfer_config= kv_events_config= ec_transfer_config= ec_events_config= ec_manager_config=
        max_num_inflight_kv_loads= max_async_kv_loads_per_step= tokens_only enable_scale_out mm_tensor_refs_config=""",
    "There is no context parallelism": """
        decode_context_parallel_size=1 prefill_context_parallel_size=1 dcp_comm_backend= dcp_q_replicate
        dcp_kv_cache_interleave_size= cp_kv_cache_interleave_size=""",
    "Ranks are fixed at start-up, and hosts are joined with --nnodes, --node-rank and --master-addr": """
        headless data_parallel_rank= data_parallel_start_rank= data_parallel_size_local= data_parallel_address=
        data_parallel_rpc_port= data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb
        data_parallel_supervisor_port= dp_supervisor_probe_interval_s= dp_supervisor_probe_timeout_s=
        dp_supervisor_probe_failure_threshold= enable_elastic_ep elastic_ep_max_dp_size= enable_fault_tolerance
        fault_tolerance_config=""",
    "GPUs are chosen with HIP_VISIBLE_DEVICES": "device_ids+",
    "The hub's token comes from HF_TOKEN or `hf auth login`": "hf_token=True",
    "The server speaks HTTP on a TCP port, and reads its certificate once": "uds= grpc grpc_port= enable_ssl_refresh",
    "The limits that can be set are --max-num-queued-reqs and --max-body-bytes": """
        max_num_queued_tokens= max_tokenize_tokens= h11_max_incomplete_event_size= h11_max_header_count=""",
    "Each request asks for this itself": "return_tokens_as_token_ids enable_force_include_usage",
    "Requests and replies cannot be changed in this way": """
        chat_template_content_format=auto|string trust_request_chat_template response_role=assistant
        reasoning_effort_map= anthropic_disabled_thinking_effort=auto
        enable_request_id_headers""",
}


class Foreign(NamedTuple):
    reason: str
    refused: bool
    takes: str
    """Nothing, `=` or `+`, as in the tables."""
    harmless: list[str]


FOREIGN = {
    name: Foreign(reason, table is REFUSED, takes, harmless.split("|"))
    for table in (NOTED, REFUSED)
    for reason, spellings in table.items()
    for name, takes, harmless in re.findall(r"(\w+)([=+]?)(\S*)", spellings)
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def note(name: str, reason: str) -> None:
    log.info("%s has no effect: %s.", flag(name), reason)


def without_foreign(values: dict[str, Any]) -> dict[str, Any]:
    for name, value in values.items():
        if (option := FOREIGN.get(name)) is None:
            continue
        if not option.refused:
            note(name, option.reason)
        elif not value or str(value) in option.harmless or (name == "headless" and values.get("node_rank")):
            note(name, "it asks for what the engine does anyway")
        else:
            raise EngineError(f"{option.reason}. Leave out {flag(name)}.")
    return {name: value for name, value in values.items() if name not in FOREIGN}
