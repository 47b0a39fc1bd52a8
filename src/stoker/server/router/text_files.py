"""A worker's tokenizer, templates and defaults, which a router copies instead of a model."""

from hashlib import sha256
from pathlib import Path, PurePosixPath

import msgspec
from msgspec import Struct

from stoker.checkpoint.hub import TEXT_FILES
from stoker.core.errors import ModelError
from stoker.text.model_text import TextSource

_CONFIG = "config.json"
_MODELS_OWN = (
    _CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)


class TextFiles(Struct):
    served_name: str
    files: dict[str, bytes]
    chat_template: str | None

    @classmethod
    def read(cls, served_name: str, source: TextSource) -> "TextFiles":
        model = Path(source.model_folder)
        folder = Path(source.tokenizer_folder or model)
        paths = {x.relative_to(folder).as_posix(): x for y in TEXT_FILES for x in folder.glob(y)}
        paths |= {name: model / name for name in _MODELS_OWN}
        files = {name: path.read_bytes() for name, path in sorted(paths.items()) if path.is_file()}
        return cls(served_name, files, source.chat_template)

    def identity(self) -> str:
        """Workers with the same one can stand in for each other, whatever their formats."""
        files = {name: data for name, data in self.files.items() if name != _CONFIG}
        parts = self.served_name, files, self.chat_template
        return sha256(msgspec.msgpack.encode(parts)).hexdigest()

    def write(self, folder: Path) -> None:
        for name, data in self.files.items():
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                raise ModelError(f"A worker sent a file called {name!r}, which no model has.")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
