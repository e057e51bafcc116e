"""A request as the tokens that one model expects."""

from functools import cached_property
from typing import Any

from gatelab.backends.local.option_paths import OptionPaths
from gatelab.backends.protocol import Request
from gatelab.backends.replies import OPENS, ControlTokens, opens_thought, with_think_marks, written_reply
from gatelab.store.content import shared_length
from gatelab.store.records import Reply

_TAIL = 64
_STAND_IN = "Quixotic"


class Prompter:
    def __init__(self, tokenizer: Any, encoder_decoder: bool, thinking: bool | None = None) -> None:
        self._thinking = thinking
        self._tokenizer = tokenizer
        self._encoder_decoder = encoder_decoder
        self._chat = bool(tokenizer.chat_template) and not encoder_decoder
        self._controls = ControlTokens(t.content for t in tokenizer.added_tokens_decoder.values() if t.special)
        self._paths: dict[tuple[tuple[str, ...], str], tuple[int, OptionPaths]] = {}

    def render(self, request: Request) -> str:
        messages = self._controls.defused(request.messages())
        if self._chat:
            switches = request.template_switches(self._thinking)
            template = self._tokenizer.apply_chat_template
            return str(template(messages, tokenize=False, add_generation_prompt=True, **switches))
        endings = {"system": "\n\n", "user": "\nAnswer: ", "assistant": "\n\n"}
        return "".join(message["content"] + endings[message["role"]] for message in messages).rstrip(" ")

    def reply(self, rendered: str, written: str, cut_off: bool) -> Reply:
        """Read a generation that still has its control tokens, since some of them mark its reasoning."""
        marked = with_think_marks(OPENS + written if opens_thought(rendered) else written)
        return written_reply(self._controls.stripped(marked), cut_off=cut_off)

    def tokenize(self, rendered: list[str]) -> list[list[int]]:
        # A chat template writes its own start token.
        return list(self._tokenizer(rendered, add_special_tokens=not self._chat, verbose=False)["input_ids"])

    def with_completion(self, request: Request, completion: str) -> tuple[list[int], list[int]]:
        """Return the prompt's tokens just as it is put in use, and those of a completion with its end mark."""
        rendered = self.render(request)
        text = self._controls.defused([{"content": completion}])[0]["content"]
        prompt, whole = self.tokenize([rendered, rendered + ("" if self._chat else " ") + text])
        shared = shared_length(prompt, whole)
        return whole[:shared], [*whole[shared:], *self._ending]

    @cached_property
    def _ending(self) -> list[int]:
        """What closes the assistant's turn, which is often not the tokenizer's own end token."""
        if self._chat:
            turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _STAND_IN}]
            after = self.tokenize([self._tokenizer.apply_chat_template(turns, tokenize=False).rpartition(_STAND_IN)[2]])
            added = self._tokenizer.added_tokens_decoder
            if closing := next((number for number, token in enumerate(after[0], 1) if token in added), None):
                return after[0][:closing]
        return [self._tokenizer.eos_token_id]

    def with_options(self, rendered: str, tokens: list[int], names: tuple[str, ...]) -> tuple[list[int], OptionPaths]:
        """Return the prompt's tokens up to where the options part from it, and the options' paths."""
        key = (names, rendered[-_TAIL:])
        if key not in self._paths:
            if self._encoder_decoder:
                trimmed, spellings = 0, self._tokenizer(text_target=list(names))["input_ids"]
            else:
                # Tokenised together with the prompt, since a token may lie across the join.
                whole = self.tokenize([rendered + ("" if self._chat else " ") + name for name in names])
                shared = shared_length(tokens, *whole)
                # The end mark tells an option from a longer one that starts with it.
                end = self._tokenizer.eos_token_id if self._chat else self.tokenize(["a\n"])[0][-1]
                trimmed, spellings = len(tokens) - shared, [[*option[shared:], end] for option in whole]
            self._paths[key] = trimmed, OptionPaths(dict(zip(names, spellings, strict=True)))
        trimmed, paths = self._paths[key]
        return tokens[: len(tokens) - trimmed], paths
