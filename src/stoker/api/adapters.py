"""From a `LoRARequest` to the adapter that an engine will load. Its tensors are checked then."""

from stoker.checkpoint.hub import resolve_files
from stoker.checkpoint.peft import CONFIG_FILE, WEIGHT_FILES, read_peft_folder
from stoker.core.errors import ModelError, RequestError
from stoker.core.lora import UNIT_RANK, Adapter, LoraConfig, LoRARequest, RoutedLoRARequest


def resolve_adapter(wanted: LoRARequest, config: LoraConfig | None) -> Adapter:
    if isinstance(wanted, RoutedLoRARequest):
        return Adapter(wanted.lora_name, b"", 0)
    if config is None:
        raise RequestError(
            "This engine keeps no room for adapters. Start it with --enable-lora "
            "(enable_lora=True in Python).",
            "lora_request",
        )
    try:
        folder = resolve_files(wanted.lora_path, WEIGHT_FILES, [CONFIG_FILE])
        stored = read_peft_folder(folder)
    except ModelError as error:
        raise RequestError(str(error), "lora_request") from None
    if stored.max_rank > config.max_lora_rank:
        raise RequestError(
            f"The adapter has rank {stored.max_rank}, but max_lora_rank is {config.max_lora_rank}.",
            "lora_request",
        )
    return Adapter(str(folder.resolve()), stored.key, -(-stored.max_rank // UNIT_RANK))
