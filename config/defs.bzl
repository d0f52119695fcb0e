"""Conditions on the back ends, for shard8's own BUILD files."""

visibility(["//..."])

def _if(setting, enabled, disabled):
    return select({Label(setting): enabled, "//conditions:default": disabled})

def if_cpu(enabled, disabled = []):
    return _if(":with_cpu", enabled, disabled)

def if_cuda(enabled, disabled = []):
    return _if(":with_cuda", enabled, disabled)

def if_cudnn(enabled, disabled = []):
    return _if(":with_cudnn", enabled, disabled)

def if_libtorch(enabled, disabled = []):
    return _if(":with_libtorch", enabled, disabled)

def if_onednn(enabled, disabled = []):
    return _if(":with_onednn", enabled, disabled)

# For `target_compatible_with`.
NEEDS_CPU = if_cpu([], [Label(":enable_cpu_is_off")])
NEEDS_CUDA = if_cuda([], [Label(":enable_cuda_is_off")])
NEEDS_CUDNN = if_cudnn([], [Label(":enable_cudnn_is_off")])
NEEDS_LIBTORCH = if_libtorch([], [Label(":enable_libtorch_is_off")])
