"""Has bitsandbytes and FlashOptim write the checkpoints that test_peer_checkpoints.py reads. FlashOptim needs a GPU.

python tests/checkpoints/save_peers.py [--only bitsandbytes|flashoptim] [--folder FOLDER]

For each case a file holds the weights and the library's state_dict() after a few steps, the library's own decoding of
that state, the next gradients, and the weights after that next step.
"""

import argparse
import importlib.metadata
from pathlib import Path

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# No block divides these. Only the first case of each library is large, to keep the files small.
LARGE, SMALL = [(67, 63), (5, 7)], [(7, 37)]
# Steps are large beside the spacing of bf16 weights, and nothing is a default, so a lost setting shows.
COMMON = {"lr": 0.02, "weight_decay": 0.1}
ADAM = COMMON | {"betas": (0.8, 0.95), "eps": 1e-6}
LION = COMMON | {"betas": (0.8, 0.95)}
SGD = COMMON | {"momentum": 0.8}
STEPS = 4


def on_the_cpu(value):
    """A copy, which later steps leave alone."""
    if isinstance(value, dict):
        return {key: on_the_cpu(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(on_the_cpu, value))
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def record(cls, options, decode, shapes=SMALL, dtype=torch.bfloat16):
    torch.manual_seed(0)
    params = [(0.05 * torch.randn(shape)).to(DEVICE, dtype).requires_grad_() for shape in shapes]
    sizes = [0.1 * torch.randn(shape).mul(0.5).exp() for shape in shapes]
    optimizer = cls(params, **options)

    def step():
        for param, size in zip(params, sizes, strict=True):
            param.grad = (size * torch.randn(size.shape)).to(DEVICE, dtype)
        grads = on_the_cpu([param.grad for param in params])
        optimizer.step()
        return grads

    for _ in range(STEPS):
        step()
    own = [decode(optimizer.state[param], param.detach()) for param in params]
    case = on_the_cpu({"weights": params, "state_dict": optimizer.state_dict(), "decoded": own})
    case["next_grads"] = step()
    return case | {"next_weights": on_the_cpu(params)}


def bitsandbytes_cases():
    from bitsandbytes import functional, optim

    def decoder(*names):
        def slot(state, number):
            values = state[f"state{number}"]
            if values.is_floating_point():
                return values
            scales, levels = state[f"absmax{number}"], state[f"qmap{number}"]
            return functional.dequantize_blockwise(values, absmax=scales, code=levels, blocksize=256)

        return lambda state, param: {name: slot(state, number) for number, name in enumerate(names, 1)}

    moments, even_small = decoder("exp_avg", "exp_avg_sq"), {"min_8bit_size": 256}
    return {
        "adamw": record(optim.AdamW8bit, ADAM, moments, LARGE),
        "adamw, 32-bit state": record(optim.AdamW32bit, ADAM, moments),
        "lion": record(optim.Lion8bit, LION | even_small, decoder("exp_avg")),
        "sgd": record(optim.SGD8bit, SGD | even_small, decoder("momentum_buffer")),
    }


def flashoptim_cases():
    from flashoptim import FlashAdamW, FlashLion, FlashSGD, reconstruct_fp32_param

    def decode(state, param):
        slots = {name: value.materialize().float() for name, value in state.items() if hasattr(value, "materialize")}
        return slots | {"master": reconstruct_fp32_param(param, state["error_bits"])}

    return {
        "adamw": record(FlashAdamW, ADAM, decode, LARGE),
        "adamw, 32-bit master": record(FlashAdamW, ADAM | {"master_weight_bits": 32}, decode),
        "adamw, unquantized": record(FlashAdamW, ADAM | {"quantize": False}, decode),
        "adamw, fp16": record(FlashAdamW, ADAM, decode, dtype=torch.float16),
        "lion": record(FlashLion, LION, decode),
        "sgd": record(FlashSGD, SGD, decode),
    }


def main():
    libraries = {"bitsandbytes": bitsandbytes_cases, "flashoptim": flashoptim_cases}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=libraries, default=list(libraries))
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    for library in arguments.only:
        path, version = arguments.folder / f"{library}.pt", importlib.metadata.version(library)
        torch.save({"version": version, "device": DEVICE, "cases": libraries[library]()}, path)
        cases = torch.load(path, weights_only=True)["cases"]
        print(f"{path}: {len(cases)} cases of {library} {version} on {DEVICE}, {path.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
