"""Makes a model with no weights from a Hugging Face configuration, or from a number of parameters."""

import json
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import nn

from ..memory.blocks import repeated_layers

_LOADERS = {
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
}
"""A kind of model may have several. The one that its checkpoint was saved from comes first, and then this order."""
_LARGEST_CONFIG_BYTES, _MOST_LAYERS, _MOST_EXPERTS = 16 << 20, 512, 4096
_FEWEST_PARAMETERS, _MOST_PARAMETERS = 10**7, 10**13
_LLAMAS_VOCABULARY, _LLAMAS_LONGEST_SEQUENCE = 128_256, 131_072


@dataclass
class Architecture:
    on_meta: Any
    loader: str
    """The name of the class in transformers that loads it."""
    source: str | None
    """What `from_pretrained` takes, or None if nothing gives this model."""
    description: str
    lora: int | None

    @property
    def longest_sequence(self) -> int:
        config = self.on_meta.config.get_text_config()
        limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        return next((each for each in limits if isinstance(each, int) and each > 0), sys.maxsize)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return list(dict.fromkeys(repeated_layers(self.on_meta)))

    @cached_property
    def blocks_in_code(self) -> str | None:
        """An expression for exactly the blocks, if they fill whole lists."""
        blocks = set(self.blocks)
        named = self.on_meta.named_modules()
        lists = {name: it for name, it in named if isinstance(it, nn.ModuleList) and len(it) and blocks.issuperset(it)}
        if self.source is None or not blocks or sum(map(len, lists.values())) != len(blocks):
            return None
        paths = ["model" + "".join(f"[{it}]" if it.isdigit() else f".{it}" for it in name.split(".")) for name in lists]
        return paths[0] if len(paths) == 1 else f"[{', '.join(f'*{path}' for path in paths)}]"


def named(text: str, lora: int | None) -> Architecture:
    """`text` is a name on the hub, a folder or a config.json. Only the configuration is read, and no code runs."""
    path = Path(text).expanduser()
    file = path / "config.json" if path.is_dir() else path if path.exists() else _downloaded(text)
    # from_pretrained would not read a file of another name.
    source = text if not path.exists() else str(file.parent) if file.name == "config.json" else None
    return from_settings(_settings_in(file), source, lora)


def like_llama(count: int, lora: int | None) -> Architecture:
    """A model of Llama 3's proportions, in which each layer has 13 times its width squared."""
    if not _FEWEST_PARAMETERS <= count <= _MOST_PARAMETERS:
        raise ValueError(
            f"a run is planned for 10m to 10t parameters, but got {count:,}. Give the model's name instead."
        )

    def vocabulary(width: int) -> int:
        return min(_LLAMAS_VOCABULARY, 32 * width)

    width = min(range(128, 2**16, 128), key=lambda it: abs(it // 128 * 13 * it**2 + 2 * vocabulary(it) * it - count))
    heads = layers = width // 128
    shared = heads // 4 if heads % 4 == 0 else heads
    in_a_layer = (count - 2 * vocabulary(width) * width) / layers - 2 * width * 128 * (heads + shared)
    settings = {"model_type": "llama", "vocab_size": vocabulary(width), "hidden_size": width}
    settings |= {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": shared}
    settings |= {"intermediate_size": max(8, round(in_a_layer / 3 / width / 8) * 8), "tie_word_embeddings": False}
    settings["max_position_embeddings"] = _LLAMAS_LONGEST_SEQUENCE
    model = from_settings(settings, None, lora)
    model.description += f", assumed to have {layers} layers of width {width} and {vocabulary(width):,} words"
    return model


def from_settings(settings: dict[str, Any], source: str | None, lora: int | None) -> Architecture:
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"transformers {transformers.__version__} has no model of the type {kind!r}, and the planner runs no code "
            "from a model's folder. Upgrade transformers, or give the number of parameters, such as 8B."
        )
    for name, value, limit in _counts_in(settings):
        if value > limit:
            raise ValueError(f"the configuration has {name}={value}, but the planner follows at most {limit}")
    is_quantized = bool(settings.get("quantization_config"))
    plain = {name: value for name, value in settings.items() if name != "quantization_config"}
    loader = _loader_for(transformers.CONFIG_MAPPING[kind], settings)
    try:
        config = transformers.AutoConfig.for_model(**plain)
        config.use_cache = config.get_text_config().use_cache = False
        with torch.device("meta"):
            model = getattr(transformers, loader).from_config(config, dtype=torch.bfloat16).train()
    except Exception as error:
        raise ValueError(f"transformers cannot make a model from this configuration: {error}") from error
    description = f"{type(model).__name__} with {sum(each.numel() for each in model.parameters()):,} parameters"
    description += ", in bf16 and not quantized as its checkpoint is" * is_quantized
    return Architecture(model if lora is None else _with_lora(model, lora), loader, source, description, lora)


def _downloaded(name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:
        raise ValueError(
            f"{name!r} is no file, no folder and no number of parameters, and Hugging Face gave no config.json for it "
            f"({type(error).__name__}). Check the name, run `hf auth login` if the model is gated, or write a "
            "number as 8B, 350m or 1.2e9."
        ) from error


def _settings_in(file: Path) -> dict[str, Any]:
    if not file.is_file() or file.stat().st_size > _LARGEST_CONFIG_BYTES:
        raise ValueError(f"{file} is missing, or is too large for a config.json. Name a base model, or its folder.")
    try:
        settings = json.loads(file.read_bytes(), object_hook=_with_special_floats)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not JSON ({error}). Name a model's config.json, or its folder.") from error
    if not isinstance(settings, dict) or "model_type" not in settings:
        raise ValueError(f"{file} has no model_type. Name the config.json of a model of transformers.")
    return settings


def _with_special_floats(value: dict[str, Any]) -> Any:
    """transformers saves an infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _counts_in(settings: dict[str, Any]) -> Iterator[tuple[str, int, int]]:
    """The numbers that decide how many modules are made, each with its limit."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _counts_in(value)
        elif isinstance(value, int) and name.endswith(("layers", "n_layer", "depth", "experts")):
            yield name, value, _MOST_EXPERTS if name.endswith("experts") else _MOST_LAYERS


def _loader_for(config_class: type, settings: dict[str, Any]) -> str:
    mappings = {loader: getattr(transformers, mapping) for loader, mapping in _LOADERS.items()}
    classes = {loader: each[config_class].__name__ for loader, each in mappings.items() if config_class in each}
    if settings.get("is_encoder_decoder"):
        classes.pop("AutoModelForCausalLM", None)  # That class would be the decoder alone.
    if not classes:
        raise ValueError(
            f"the planner follows models that learn from text, and {config_class.__name__} makes none. "
            "Give the number of parameters alone, such as 8B, for all but the activations."
        )
    return min(classes, key=lambda loader: classes[loader] not in (settings.get("architectures") or ()))


def _with_lora(model: nn.Module, rank: int) -> Any:
    import peft

    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        config = peft.LoraConfig(r=rank, target_modules="all-linear")
        try:
            adapted = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
        except ValueError as error:
            raise ValueError(
                f"--lora adapts every linear layer, which PEFT refuses for this model ({error}). "
                "Give the number of its parameters instead, such as 8B."
            ) from error
    # PEFT gives an adapter its layer's dtype everywhere but on the meta device.
    for param in filter(lambda each: each.requires_grad, adapted.parameters()):
        param.data = param.data.bfloat16()
    return adapted
