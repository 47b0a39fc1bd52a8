"""What a chat template can express, learnt from its source and from a few trial conversations."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from stoker.core.errors import RequestError
from stoker.text.answers import formats
from stoker.text.chat_template import ChatTemplate

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        source = template.source
        names_developer = "'developer'" in source or '"developer"' in source
        self.developer_role = "developer" if names_developer else "system"
        self.thinking = formats.recognise_thinking(source)
        self.shows_tools = "tools" in template.names
        self.knows_tools = self.shows_tools or "tool_calls" in source
        self.calls = formats.recognise_calls(source)
        if self.calls is None and "tool_calls" not in source:
            self.calls = formats.HERMES
        # DeepSeek V3's templates drop some calls, and fail on others.
        is_unreliable = self.calls in (formats.DEEPSEEK_V3, formats.DEEPSEEK_V3_1)
        self.shows_calls = "tool_calls" in source and not is_unreliable

    @cached_property
    def takes_system(self) -> bool:
        return self._try("system", "user") is not None or self._try("user") is None

    @cached_property
    def takes_repeated_roles(self) -> bool:
        return self._try("user", "user") is not None or self._try("user") is None

    @cached_property
    def keeps_system_in_place(self) -> bool:
        """Others refuse a later system message, drop it, or move it to the top."""
        if self._try("user", "assistant", "user") is None:
            return True  # Nothing can be learnt.
        prompt = self._try("user", "assistant", "system", "user")
        return prompt is not None and prompt.find("(2)") >= prompt.find("(1)")

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """The template's own switches for an effort. Empty if it has none."""
        variables = self.thinking_variables(effort != "none")
        if "reasoning_effort" in self.template.names and self._efforts:
            wanted = EFFORTS.index(effort)

            def distance(level: str) -> tuple[bool, float]:
                is_opposite = (level == "none") != (effort == "none")
                return is_opposite, abs(EFFORTS.index(level) - wanted - 0.1)  # Ties go up.

            variables["reasoning_effort"] = min(self._efforts, key=distance)
        return variables

    def thinking_variables(self, is_on: bool) -> dict[str, Any]:
        for name in ("enable_thinking", "thinking"):
            if name in self.template.names:
                return {name: is_on}
        return {}

    @cached_property
    def _efforts(self) -> list[str]:
        if self.calls is formats.HARMONY:  # Its template writes any word, but it knows these.
            return ["low", "medium", "high"]
        return [
            level
            for level in EFFORTS
            if self._try("user", variables={"reasoning_effort": level}) is not None
        ]

    def _try(self, *roles: str, variables: Mapping[str, Any] | None = None) -> str | None:
        messages = [{"role": role, "content": f"({index})"} for index, role in enumerate(roles)]
        try:
            return self.template.render(messages, variables=variables)
        except RequestError:
            return None
