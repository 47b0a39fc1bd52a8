"""Lays out `--help` by topic, since a command that starts an engine has 50 flags or more."""

import re
from typing import Any

import typer

# By parameter. One that is not listed comes first, under "Options".
_TOPICS = {
    "Model": "revision tokenizer chat_template device dtype quantization load_format verify_key "
    "trust_engine",
    "Batch and context": "max_batch_size max_num_tokens max_seq_len scheduler_policy "
    "chunked_prefill cuda_graphs overlap_scheduler",
    "KV cache": "kv_cache_dtype free_gpu_memory_fraction kv_cache_max_tokens block_reuse "
    "kv_cache_host_memory_bytes tokens_per_block max_attention_window_size sink_token_length",
    "Speculation": "speculative_decoding_mode draft_model max_draft_len draft_tree_width "
    "target_model",
    "Adapters": "lora lora_dir allow_lora_loading enable_lora max_lora_rank max_loras "
    "lora_target_modules",
    "Images": "allowed_media_domains allowed_local_media_path",
    "Several GPUs and servers": "tp_size pp_size ep_size moe_tp_size enable_attention_dp "
    "world_size gpu_device_ids leader_address rank_timeout_seconds server_role "
    "kv_transfer_timeout_ms allow_routing",
    "Overload and faults": "max_queue_size max_queue_seconds max_stall_seconds max_step_seconds "
    "max_restarts exit_timeout_secs max_image_bytes",
    "Security": "api_key admin_key tenants ssl_certfile ssl_keyfile ssl_ca_certs allowed_origins "
    "allowed_hosts",
    "Logs, metrics and traces": "log_format log_requests log_file metrics_port metrics_address "
    "allow_metrics allow_gpu_metrics allow_cpu_metrics metrics_interval_ms metrics_config "
    "otlp_traces_endpoint profile_dir",
    "Triton's repositories": "model_repository model_control_mode load_model repository_poll_secs "
    "exit_on_error strict_readiness allow_hooks",
    "Triton's protocol": "grpc_port http_address grpc_address allow_http allow_grpc "
    "http_max_input_size grpc_use_ssl grpc_use_ssl_mutual grpc_server_cert grpc_server_key "
    "grpc_root_cert http_restricted_api grpc_restricted_protocol",
    "gRPC's connections": "grpc_keepalive_time grpc_keepalive_timeout "
    "grpc_keepalive_permit_without_calls grpc_http2_max_pings_without_data "
    "grpc_http2_min_recv_ping_interval_without_data grpc_http2_max_ping_strikes "
    "grpc_max_connection_age grpc_max_connection_age_grace",
}
_TOPIC_OF = {name: topic for topic, names in _TOPICS.items() for name in names.split()}
_MOST_FLAGS_IN_ONE_LIST = 30
_TYPE = re.compile(r" <(?:list\[)?(\w+)[^>]*>")
_VARIABLE = re.compile(r"env var: (\w+)(?:; )?")


def write_flags(command: Any, context: typer.Context, formatter: Any) -> None:
    parameters = command.get_params(context)
    topic_of = _TOPIC_OF if len(parameters) > _MOST_FLAGS_IN_ONE_LIST else {}
    sections: dict[str, list[tuple[str, str]]] = {x: [] for x in ("Arguments", "Options", *_TOPICS)}
    for each in parameters:
        if record := each.get_help_record(context):
            is_argument = each.param_type_name == "argument"
            title = "Arguments" if is_argument else topic_of.get(each.name, "Options")
            sections[title].append(_tidied(record, is_argument))
    for title, records in sections.items():
        if records:
            with formatter.section(title):
                formatter.write_dl(records, col_max=34)


def _tidied(record: tuple[str, str], is_argument: bool) -> tuple[str, str]:
    """Leaves out Python's names for types, and variables that are spelled as their flag is."""
    names, text = record
    usual = "STOKER_" + re.split("[ ,]", names.lstrip("-"))[0].replace("-", "_").upper()
    text = _VARIABLE.sub(lambda found: "" if found[1] == usual else found[0], text)
    text = re.sub(r"default: \((.*?)\)(?=[;\]])", r"default: \1", text).removesuffix("[]")
    metavars = {"int": " N", "float": " X"}
    names = _TYPE.sub(lambda found: "" if is_argument else metavars.get(found[1], " TEXT"), names)
    return names, text.rstrip()
