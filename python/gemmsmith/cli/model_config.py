"""The sizes of a model's layers, from its config.json alone."""

import re
from pathlib import Path
from typing import Any

from gemmsmith._harness.layer_cases import WholeLayer
from gemmsmith._harness.shapes import Shape
from gemmsmith._ops.gate_slopes import GPT_OSS, Gate
from gemmsmith.cli.checkpoint import faults_reported
from gemmsmith.cli.terminal import CommandError, printable
from gemmsmith.nn._files import CONFIG, read_json

# Families spell these in many ways.
_EXPERTS = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
_TOP_K = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "experts_per_token",
    "top_k_experts",
    "moe_topk",
    "moe_top_k",
    "moe_k",
)
_EXPERT_WIDTH = ("moe_intermediate_size", "expert_intermediate_size")
_EXPERT_HIDDEN = ("moe_latent_size", "routed_expert_hidden_size")
_SHARED_WIDTH = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")
_ACTIVATION = ("hidden_activation", "mlp_hidden_act", "hidden_act")
_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
    "situ": "situ",
    "relu2": "relu2",
}


class ModelConfig:
    """`model` is a folder, a config file, or a name on the hub."""

    def __init__(self, model: str) -> None:
        file = _find(model)
        self._name = printable(file)
        with faults_reported():
            settings = read_json(file)
        text = settings.get("text_config")  # of a model that also reads images
        self._settings: dict[str, Any] = text if isinstance(text, dict) else settings

    def layers(self, function: str) -> dict[str, WholeLayer]:
        """The layers of one token that this function would run, on one GPU, each under what it is."""
        hidden = self._required("hidden_size")
        if function == "moe":
            return self._experts(hidden)
        widths = self._mlp_widths()
        if function == "mlp":
            if not widths:
                raise CommandError(f"{self._name} describes no dense MLP or shared expert. Try --op moe.")
            gate = self._gate()
            return {
                f"{name}, {gate.activation}": WholeLayer("mlp", Shape(1, width, hidden), gate=gate)
                for name, width in widths.items()
            }
        sizes = self._attention(hidden)
        for name, width in widths.items():
            rows = width if self._gate().activation == "relu2" else 2 * width
            sizes |= {f"{name} gate and up": (rows, hidden), f"{name} down": (hidden, width)}
        return {name: WholeLayer("linear", Shape(1, *size)) for name, size in sizes.items()}

    def _experts(self, hidden: int) -> dict[str, WholeLayer]:
        experts = self._size(*_EXPERTS)
        if not experts:
            raise CommandError(f"{self._name} has no experts: none of {', '.join(_EXPERTS)} is set. Try --op mlp.")
        shape = Shape(1, self._required(*_EXPERT_WIDTH, "intermediate_size"), self._size(*_EXPERT_HIDDEN) or hidden)
        top_k, is_gpt_oss = self._required(*_TOP_K), self._settings.get("model_type") == "gpt_oss"
        gate = GPT_OSS if is_gpt_oss else self._gate()
        layer = WholeLayer("moe", shape, experts, top_k, gate, has_biases=is_gpt_oss)
        return {f"{top_k} of {experts} experts, {gate.activation}": layer}

    def _mlp_widths(self) -> dict[str, int]:
        """Where the experts have no width of their own, `intermediate_size` is theirs."""
        expert_width = self._size(*_EXPERT_WIDTH)
        is_experts = self._size(*_EXPERTS) and not expert_width
        dense = self._size("intermediate_size_mlp") or (0 if is_experts else self._size("intermediate_size"))
        shared = self._size(*_SHARED_WIDTH) or self._size("n_shared_experts", "num_shared_experts") * expert_width
        return {name: width for name, width in (("MLP", dense), ("shared expert", shared)) if width}

    def _attention(self, hidden: int) -> dict[str, tuple[int, int]]:
        """N and K of its projections. Those that share an input are one, as in a server."""
        heads = self._required("num_attention_heads")
        if latent := self._size("kv_lora_rank"):
            plain, rotary, value = (self._size(f"{part}_head_dim") for part in ("qk_nope", "qk_rope", "v"))
            queries, query_latent = heads * (plain + rotary), self._size("q_lora_rank")
            sizes = {
                "attention in": ((query_latent or queries) + latent + rotary, hidden),
                "attention queries": (queries, query_latent),
                "attention keys and values": (heads * (plain + value), latent),
                "attention out": (hidden, heads * value),
            }
        else:
            head = self._size("head_dim") or hidden // heads
            inputs = (heads + 2 * (self._size("num_key_value_heads") or heads)) * head
            sizes = {"attention in": (inputs, hidden), "attention out": (hidden, heads * head)}
        return {name: size for name, size in sizes.items() if all(size)}

    def _gate(self) -> Gate:
        key = next((key for key in _ACTIVATION if self._settings.get(key) is not None), None)
        name = "silu" if key is None else self._settings[key]
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            raise CommandError(
                f"{self._name}: {key} is {printable(repr(name))}, which mlp and moe lack. Give --shapes."
            )
        return Gate(_ACTIVATIONS[name])

    def _size(self, *keys: str) -> int:
        """The first of them that is set, or 0. Of a size for each layer, the first layer's."""
        for key in keys:
            value = self._settings.get(key)
            value = value[0] if isinstance(value, list) and value else value
            if value is not None and (type(value) is not int or not 0 <= value < 2**31):
                raise CommandError(f"{self._name}: {key} is {printable(repr(value))}, which is no size. Give --shapes.")
            if value:
                return int(value)
        return 0

    def _required(self, *keys: str) -> int:
        if size := self._size(*keys):
            return size
        raise CommandError(f"{self._name} has no {' or '.join(keys)}. Give --shapes.")


def _find(model: str) -> Path:
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path / CONFIG
    if path.is_file():
        return path.with_name(CONFIG) if path.suffix == ".safetensors" else path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model, re.ASCII) or model.endswith((".json", ".safetensors")):
        raise CommandError(f"--model {printable(model)}: there is no such folder or file.")
    from huggingface_hub import hf_hub_download  # slow to import, and a folder does not need it

    try:
        return Path(hf_hub_download(model, CONFIG))
    except Exception as error:  # the hub's client raises those of its HTTP library, which varies by version
        reason = printable(str(error).strip().partition("\n")[0])
        raise CommandError(
            f"--model {model} is not a folder, and the Hugging Face hub did not give it: {reason}"
        ) from error
