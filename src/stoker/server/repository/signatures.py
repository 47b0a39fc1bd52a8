"""The tensors that a config declares, each with the role that it plays."""

import logging
from collections.abc import Callable, Mapping

from stoker.core.checks import quoted
from stoker.core.errors import ModelError
from stoker.protocols.job import Json
from stoker.protocols.triton import roles
from stoker.protocols.triton.responses import KINDS
from stoker.protocols.triton.signature import Declared, Signature
from stoker.protocols.triton.stock import stock_configs
from stoker.protocols.triton.tensors import DTYPES
from stoker.server.models.specs import Kind, Step
from stoker.server.repository.parameters import Notes

# By role. Any other output is a number.
_TEXT_OUTPUTS = ("text_output", "finish_reason", "stop_reason")
_STAGES = ["preprocessing", "engine", "postprocessing"]
# What must flow from one stage of an ensemble into the next.
_HANDOVERS = (("INPUT_ID", "input_ids"), ("output_ids", "TOKENS_BATCH"))


def read_signature(
    config: Json, kind: Kind, mapped_roles: Mapping[str, str] | None = None
) -> Signature:
    """An ensemble's tensors take their roles from the steps that they are mapped to."""

    def role_of(name: str) -> str:
        return roles.role_of(name) if mapped_roles is None else mapped_roles.get(name, "")

    if config["max_batch_size"] < 0:
        raise ModelError("max_batch_size must not be negative.")
    inputs, outputs = {}, {}
    for tensor in config["input"]:
        role = role_of(tensor["name"])
        if kind == "preprocessing":
            role = _preprocessing_role(tensor["name"])
        datatype = roles.INPUTS[role][0] if role in roles.INPUTS else None
        is_optional = tensor.get("optional", False) or role in roles.PASSED_THROUGH
        inputs[tensor["name"]] = _declare(tensor, role, datatype, is_optional)
    asked_for = {each.role.removeprefix("return_") for each in inputs.values()}
    for tensor in config["output"]:
        role = role_of(tensor["name"])
        datatype = "BYTES" if role in _TEXT_OUTPUTS else "FP32" if role in KINDS else None
        is_optional = role in asked_for or not role.endswith("_reason")
        outputs[tensor["name"]] = _declare(tensor, role, datatype, is_optional)
    return Signature(config["name"], config["max_batch_size"], inputs, outputs)


def check_required_inputs(signature: Signature, *, has_hook: bool) -> None:
    for tensor in signature.inputs.values():
        is_read = tensor.role in roles.INPUTS or (has_hook and tensor.role == roles.HOOK_ROLE)
        if not is_read and not tensor.is_optional:
            raise ModelError(
                f"The required input {quoted(tensor.name)} is not one that Stoker knows. Mark it "
                "optional, or read it in a hook of the preprocessing model (docs/triton.md)."
            )


def check_outputs(signature: Signature, kind: Kind, notes: Notes) -> None:
    if kind in ("preprocessing", "postprocessing"):
        stock = [tensor["name"] for tensor in stock_configs()[kind]["output"]]
        if stock[0] not in signature.outputs:
            raise ModelError(f"A {kind} model must declare the output {stock[0]}.")
        unknown = [name for name in signature.outputs if name not in stock]
    else:
        unknown = [name for name, tensor in signature.outputs.items() if tensor.role not in KINDS]
    if unknown:
        listed = ", ".join(map(quoted, unknown))
        notes.append((logging.INFO, f"Its own replies never hold the outputs {listed}."))


def read_ensemble(
    config: Json, kind_of: Callable[[str], Kind]
) -> tuple[list[Step], dict[str, str]]:
    """Its steps in order, and the role of each tensor that they read or write."""
    steps = config.get("ensemble_scheduling", {}).get("step", [])
    by_kind: dict[str, Json] = {kind_of(step["model_name"]): step for step in steps}
    if len(by_kind) < len(steps) or "engine" not in by_kind or by_kind.keys() - set(_STAGES):
        raise ModelError(
            "An ensemble may hold one TensorRT-LLM model, with a preprocessing model before it and "
            "a postprocessing model after it. Put other steps in a hook (docs/triton.md)."
        )
    for before, after, (output, wanted) in zip(_STAGES, _STAGES[1:], _HANDOVERS, strict=False):
        if before in by_kind and after in by_kind:
            between = by_kind[before]["output_map"].get(output)
            if between is None or between != by_kind[after]["input_map"].get(wanted):
                raise ModelError(
                    f"The ensemble must map one step's {output} to the next's {wanted}."
                )
    mapped: dict[str, str] = {}
    ordered = [(kind, by_kind[kind]) for kind in _STAGES if kind in by_kind]
    for kind, step in ordered:
        for inner, outer in step["input_map"].items():
            role = _preprocessing_role(inner) if kind == "preprocessing" else roles.role_of(inner)
            if mapped.get(outer, roles.HOOK_ROLE) == roles.HOOK_ROLE:
                mapped[outer] = role
        mapped |= {outer: roles.role_of(inner) for inner, outer in step["output_map"].items()}
    for tensor in (*config["input"], *config["output"]):
        if tensor["name"] not in mapped:
            raise ModelError(f"The ensemble's {quoted(tensor['name'])} is mapped to no step.")
    versions = [(step["model_name"], step["model_version"]) for _, step in ordered]
    return [Step(name, version if version > 0 else None) for name, version in versions], mapped


def _preprocessing_role(name: str) -> str:
    """The stock inputs are in capitals. A `temperature` here is the hook's to read."""
    role = roles.role_of(name)
    return role if name.isupper() and role in roles.INPUTS else roles.HOOK_ROLE


def _declare(tensor: Json, role: str, stock_type: str | None, is_optional: bool) -> Declared:
    datatype = str(tensor["data_type"]).removeprefix("TYPE_").replace("STRING", "BYTES")
    if datatype not in DTYPES:  # A placeholder stood there.
        datatype = stock_type or "FP32"
        tensor["data_type"] = f"TYPE_{datatype.replace('BYTES', 'STRING')}"
    if stock_type and (datatype == "BF16" or (datatype == "BYTES") != (stock_type == "BYTES")):
        raise ModelError(f"The tensor {quoted(tensor['name'])} cannot be {tensor['data_type']}.")
    return Declared(tensor["name"], datatype, tensor["dims"], role, is_optional)
