import torch

from .builders import RMSNormBuilder

ops = RMSNormBuilder().load()


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        y, scales = torch.empty_like(x), x.new_empty(len(x), dtype=torch.promote_types(x.dtype, torch.float32))
        ops.forward(x, weight, y, scales, eps, grid=len(x), block=256)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad_y):
        x, weight, scales = ctx.saved_tensors
        grad_x, grad_weight = torch.empty_like(x), torch.empty_like(weight)
        ops.backward_input(grad_y, x, weight, scales, grad_x, grid=len(x), block=256)
        ops.backward_weight(grad_y, x, scales, grad_weight, grid=(len(weight) + 31) // 32, block=(32, 8))
        return grad_x, grad_weight, None


def rms_norm(x, weight, eps=1e-6):
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"the weight must have the shape {x.shape[-1:]}, but has {weight.shape}")
    return _RMSNorm.apply(torch.atleast_2d(x).flatten(0, -2), weight.to(x.dtype), eps).reshape(x.shape)
