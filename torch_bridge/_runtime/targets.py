"""The dotted names of what is private in torch and torch_xla, and that we hook or look for."""

MODULE_APPLY = "torch.nn.Module._apply"
RUN_BACKWARD = "torch.autograd._engine_run_backward"
FIRST_GRADIENTS = "torch.autograd._make_grads"
SEED_CUSTOM_DEVICE = "torch.random._seed_custom_device"
REGISTER_DEVICE_MODULE = "torch._register_device_module"
SCRIPT_BUILTIN = "torch.jit._builtins._find_builtin"
CHECKPOINT_DEVICE = "torch.utils.checkpoint._infer_device_type"
HAS_FOREACH = "torch.nn.utils.clip_grad._device_has_foreach_support"
FUSED_DEVICES = "torch.optim.optimizer._get_fused_kernels_supported_devices"
FUSED_ADAM = "torch.optim.adam._fused_adam"
FUSED_ADAGRAD = "torch.optim.adagrad._fused_adagrad"
# For each module of `torch.optim`, its default loop and that of `foreach=True`.
OPTIMIZER_LOOPS = {
    name: tuple(f"torch.optim.{name}._{kind}_tensor_{name}" for kind in ("single", "multi"))
    for name in ("adadelta", "adagrad", "adam", "adamax", "nadam", "radam", "rmsprop", "sgd")
}
OVERLAPPING_INPUTS = "torch._functorch._aot_autograd.runtime_wrappers.compute_overlapping_inputs"
UNSCALE = "torch.amp.GradScaler._unscale_grads_"
FIND_INF = "torch.amp.GradScaler._check_inf_per_device"
DEFAULT_BACKEND = "torch._TorchCompileInductorWrapper.__call__"
FIND_OP = "torch._ops._get_packet"
HAS_OWN_KERNEL = "torch._C._dispatch_has_kernel_for_dispatch_key"
FUNCTIONALIZE_BY_BASES = "torch._higher_order_ops.auto_functionalize.do_auto_functionalize_v2"
SAVE = "torch.serialization._save"
SAVE_LEGACY = "torch.serialization._legacy_save"
LOAD = "torch.serialization._load"
LOAD_LEGACY = "torch.serialization._legacy_load"
REDUCE_TENSOR = "torch.Tensor._reduce_ex_internal"
FINISH_LOADED_TENSOR = "torch._utils._restore_device_fake_mode"
REBUILD_DEVICE_TENSOR = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
RUN_ON_ZEROS = "torch._subclasses.fake_tensor.run_fallback_kernel"
DYNAMO = "torch._dynamo"
TRACE_VALUE = "torch._dynamo.variables.builder.VariableBuilder.__call__"

STEP_MARKER = "torch_xla._XLAC._xla_step_marker"
COMPUTE_LIVE = "torch_xla._XLAC._xla_sync_live_tensors"
COMPUTE = "torch_xla._XLAC._xla_sync_multi"
TO_HOST = "torch_xla._XLAC._xla_get_cpu_tensors"
LOCAL_SHARDS = "torch_xla._XLAC._get_local_shards"
SHARD_PLACES = "torch_xla._XLAC._get_local_shard_replica_and_indices"
GRAPH_HASH = "torch_xla._XLAC._get_graph_hash"
COMPILE_AHEAD = "torch_xla._XLAC._xla_warm_up_cache"
SET_EAGER_MODE = "torch_xla._XLAC._set_use_eager_mode"
GET_SEED = "torch_xla._XLAC._xla_get_rng_seed"
SET_SEED = "torch_xla._XLAC._xla_set_rng_seed"
SEED_OPERAND = "torch_xla._XLAC._get_base_seed_as_tensor"
MARK_DYNAMIC = "torch_xla._XLAC._xla_mark_dynamic"
SPLIT_COMPILED = "torch_xla._dynamo.dynamo_bridge.extract_compiled_graph_helper"
TRACE_COMPILED = "torch_xla._dynamo.dynamo_bridge.extract_graph_helper"
TRY_NODE = "torch_xla._dynamo.dynamo_bridge.UnsupportedNodesCollector.run_node"
EXPORT = "torch_xla.stablehlo._exported_program_to_stablehlo_bundle"
NEW_SPAWNED_FUNCTION = "torch_xla._internal.pjrt._SpawnFn.__init__"
WHILE_LOOP = "torch_xla.experimental.fori_loop._xla_while_loop_wrapper"
# These make a module of nodes, for `scan`, `while_loop`, gradient accumulation or an export.
LOWERINGS = (
    "torch_xla._XLAC.lowering.LoweringContext.build",
    "torch_xla._XLAC.lowering.LoweringContext.buildforiloop",
    "torch_xla._XLAC._get_xla_tensors_hlo",
    "torch_xla._XLAC._get_xla_tensors_hlo_proto",
    "torch_xla._XLAC._get_stablehlo",
)
POOL_LEVELS = "torchvision.ops.poolers._multiscale_roi_align"
# How the names start of the modules that run a function on stand-ins, to make a program of it.
TRACERS = (
    "torch_xla._dynamo.",
    "torch_xla.stablehlo.",
    "torch_xla.experimental.scan.",
    "torch_xla.experimental.fori_loop.",
    "torch_xla.experimental.gradient_accumulation.",
)
