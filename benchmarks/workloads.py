"""The parameter shapes of real models."""

Shapes = list[tuple[int, ...]]


def gpt2(layers: int, width: int, tokens: int = 50257, positions: int = 1024) -> Shapes:
    block: Shapes = []
    for inputs, outputs in ((0, 1), (1, 3), (1, 1), (0, 1), (1, 4), (4, 1)):  # 0 inputs: a layer norm
        block += [(inputs * width, outputs * width) if inputs else (width,), (outputs * width,)]
    return [(tokens, width), (positions, width), *block * layers, (width,), (width,)]


def resnet50() -> Shapes:
    def normed_conv(inputs: int, outputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, channels = normed_conv(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += normed_conv(channels, width, 1) + normed_conv(width, width, 3) + normed_conv(width, 4 * width, 1)
            shapes += normed_conv(channels, 4 * width, 1) if block == 0 else []
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
"""Llama-3.2-1B, whose output head is its embedding."""

LLAMA_8B = LLAMA_1B | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
"""Llama-3-8B, which has an output head of its own."""

SMOLLM_135M = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
"""Most of its rows are no whole blocks of 8-bit state."""


def llama(config: dict[str, int]) -> Shapes:
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    attention: Shapes = [(width, width), (keys, width), (keys, width), (width, width)]
    block = [*attention, (inner, width), (inner, width), (width, inner), (width,), (width,)]
    return [(config["vocab_size"], width), *block * config["num_hidden_layers"], (width,)]


WORKLOADS: dict[str, Shapes] = {
    "gpt2-124m": gpt2(12, 768),
    "gpt2-1.5b": gpt2(48, 1600),
    "llama-1b": llama(LLAMA_1B),
    "smollm-135m": llama(SMOLLM_135M),
    "resnet50": resnet50(),
    "convs-1x1": [shape for shape in resnet50() if shape[2:] == (1, 1)],
    "lora-448": [(16, 4096), (4096, 16)] * 224,
    "tiny-2000": [(1024,)] * 2000,
    "matrices-500": [(64, 64)] * 500,
    "demo-42": [*gpt2(3, 128, tokens=256, positions=64), (256, 128), (256,)],
}
