"""The names and defaults of the settings of PyTorch's tracer that capture does not act on."""

from __future__ import annotations

from typing import Any

# Another value asks for a result that is not eager's, or for a check that nothing here makes.
FIXED: dict[str, Any] = {
    "replay_side_effects": True,
    "side_effect_replay_policy": "info",
    "verify_correctness": False,
    "only_allow_pt2_compliant_ops": False,
    "numpy_default_float": "float64",
    "numpy_default_complex": "complex128",
    "numpy_default_int": "int64",
    "inject_BUILD_SET_unimplemented_TESTING_ONLY": False,
}

# These tune, log or debug machinery that only PyTorch has, and no result depends on them.
_ON = """
    assume_dunder_attributes_remain_unchanged automatic_dynamic_local_pgo capture_autograd_function
    capture_func_transforms capture_sparse_compute dynamic_shapes enable_aot_compile
    enable_cpp_framelocals_guard_eval enable_cpp_guard_manager enable_dynamo_decompositions
    enable_faithful_generator_behavior enable_trace_contextlib error_on_nested_fx_trace
    error_on_nested_jit_trace fake_tensor_cache_enabled fake_tensor_disable_inference_mode
    force_nn_module_property_static_shapes force_parameter_static_shapes
    graph_break_on_nn_param_ctor guard_nn_modules guard_nn_modules_using_dict_tags
    inline_inbuilt_nn_modules inline_single_use_invoke_subgraph inline_torch_dispatch_torch_compile
    install_free_tensors_for_export issue_3_13_0_warning log_compilation_metrics optimize_ddp
    raise_on_ctx_manager_usage record_runtime_overhead report_guard_failures
    rewrite_assert_with_torch_assert run_gc_after_compile same_two_models_use_fp64
    skip_code_recursive_on_cache_limit_hit skip_code_recursive_on_recompile_limit_hit
    skip_fsdp_guards skip_nnmodule_hook_guards skip_no_tensor_aliasing_guards_on_parameters
    skip_tensor_guards_with_matching_dict_tags skip_torchrec trace_numpy
    use_lamba_guard_for_object_aliasing use_lazy_graph_module
    """
_OFF = """
    allow_empty_graphs allow_ignore_mark_dynamic allow_rnn allow_unspec_int_on_nn_module
    automatic_dynamic_exclusion_guard caching_precompile capture_profiler_record_function
    compiled_autograd constant_fold_autograd_profiler_enabled cprofile
    cudagraph_backend_keep_input_mutation cudagraph_backend_support_input_mutation
    debug_disable_compile_counter debug_force_graph_break_on_leaf_return debug_force_nested_calls
    do_not_emit_runtime_asserts dont_skip_tracing dynamo_profiler enable_compiler_collectives
    enable_cpp_symbolic_shape_guards enable_invoke_subgraph_regional_compile enable_p2p_compilation
    enable_trace_load_build_class enable_trace_unittest
    error_on_dynamo_callback_in_fullgraph_compiled_code fake_tensor_cache_crosscheck_enabled
    force_compile_during_fx_trace force_cudagraph_gc force_disable_caches
    force_unspec_int_unbacked_size_like_on_torchrec_kjt generate_pycode graph_deduplication_lint
    inline_invoke_subgraph install_free_tensors leaf_function_check_escaped_gradients
    leaf_function_validate_outputs log_graph_in_out_metadata nested_graph_breaks
    optimize_ddp_lazy_compile prefer_deferred_runtime_asserts_over_guards prepare_freezing
    raise_on_unsafe_aot_autograd record_compile_time_instruction_count replay_record_enabled
    repro_forward_only repro_ignore_non_fp skip_fwd_side_effects_in_bwd_under_checkpoint
    skip_guards_on_constant_func_defaults strict_precompile trace_autograd_ops
    track_nodes_for_deduplication use_graph_deduplication use_numpy_random_stream
    use_recursive_dict_tags_for_guards verbose wrap_top_frame
    """
_UNSET = """
    automatic_dynamic_remote_pgo dead_code_elimination invalidate_compile_context_weakrefs job_id
    log_file_name pgo_extra_read_key pgo_extra_write_key pt2_compile_id_prefix repro_after
    """
_TEXTS = """
    cache_key_tag debug_backend_override debug_dynamo_config_override debug_inductor_config_override
    dynamic_sources dynamic_values unbacked_sources
    """
_SETS = """
    allowed_functions_module_string_ignorelist ignore_logger_methods ignore_logging_functions
    nontraceable_tensor_subclasses reorderable_logging_functions traceable_tensor_subclasses
    """
INERT: dict[str, Any] = {
    **dict.fromkeys(_ON.split(), True),
    **dict.fromkeys(_OFF.split(), False),
    **dict.fromkeys(_UNSET.split()),
    **dict.fromkeys(_TEXTS.split(), ""),
    **{name: set() for name in _SETS.split()},
    "minimum_call_count": 1,
    "automatic_dynamic_shapes_mark_as": "dynamic",
    "repro_level": 2,
    "repro_tolerance": 0.001,
    "max_saved_pointers_for_recursive_dict_tags_check": 256,
    "debug_dir_root": "torch_compile_debug",
    "skipfiles_inline_module_allowlist": {},
    "compiled_autograd_kwargs_override": {},
}
