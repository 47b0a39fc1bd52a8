"""What the supervisor tells every front end."""

from pathlib import Path

import msgspec

from stoker.core.config import EngineConfig
from stoker.engine.wire import Wiring
from stoker.text.model_text import TextSource


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    config: EngineConfig
    text: TextSource
    wiring: Wiring
    model_name: str
    start_time: int  # In seconds since the epoch.

    def save(self) -> Path:
        path = Path(self.wiring.folder, "settings.json")
        path.write_bytes(msgspec.json.encode(self))
        return path

    @classmethod
    def load(cls, path: Path) -> "ServerSettings":
        return msgspec.json.decode(path.read_bytes(), type=cls)
