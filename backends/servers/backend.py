"""The `vllm` and `llama-server` backends: a server that is started for the job, or borrowed from what is served."""

from collections.abc import Sequence
from typing import Any

from gatelab.backends.conversion.plan import Prepared
from gatelab.backends.http.completions import tokens_to_tell_apart
from gatelab.backends.http.openai import OpenAIBackend
from gatelab.backends.machine.facts import facts_of
from gatelab.backends.machine.launches import Launch, Record
from gatelab.backends.protocol import Frame, ReasonedFrame, Request
from gatelab.backends.replies import CLOSES, OPENS, ControlTokens
from gatelab.backends.servers.diagnosis import failure
from gatelab.backends.servers.dialects import DIALECTS, template_switches
from gatelab.backends.servers.runtimes import Runtime
from gatelab.backends.servers.starting import start_server
from gatelab.store.flocks import is_held
from gatelab.store.lab.models import EndpointModel, ServerModel

_LONGEST_REASONS = 1000


class ServerBackend(OpenAIBackend):
    def __init__(
        self,
        name: str,
        spec: ServerModel,
        prepared: Prepared,
        runtime: Runtime,
        key: str,
        borrowed: Record | None,
        beside: Sequence[int],
    ) -> None:
        facts = facts_of(prepared.weights.fetch())
        self._name, self._server, self._dialect = name, spec, DIALECTS[spec.backend]
        self._controls = ControlTokens(facts.control_tokens)
        self._drops_closing_mark = CLOSES in facts.control_tokens
        self._launch: Launch | None = None
        if record := borrowed:
            print(f"Using the server that is up for `gatelab serve`. Its log is {record.log}.", flush=True)
        else:
            self._launch = start_server(name, spec, prepared, facts, runtime, key, beside)
            record = self._launch.record
        assert record.offer
        self._record, self._offer = record, record.offer
        settings = spec.model_dump(include={"timeout", "retries", "extra_body"})
        settings["extra_body"].pop("chat_template_kwargs", None)  # `body` merges them with ours
        address = {"url": self._offer.url, "name": self._offer.alias, "concurrency": self._offer.slots}
        super().__init__(name, EndpointModel.model_validate({"backend": "openai", **address, **settings}))
        self.caches_by_slot = spec.backend == "llama-server"
        self.context, self.runtime = self._offer.context, self._offer.runtime

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request) | self._dialect.sampling
        body["messages"] = self._controls.defused(body["messages"])
        if self.context and body["max_tokens"] >= self.context:  # vLLM refuses that, and the context ends it sooner
            del body["max_tokens"]
        if switches := template_switches(self._server, request):
            body["chat_template_kwargs"] = switches
        if self._starts_in_thought(request.frame) and self._drops_closing_mark:
            body["skip_special_tokens"] = False
        if isinstance(request.frame, ReasonedFrame):
            # A small model would go on until it is cut off, and give no verdict.
            reasoning = body["response_format"]["json_schema"]["schema"]["properties"]["reasoning"]
            reasoning["maxLength"] = min(_LONGEST_REASONS, 2 * request.frame.decoding.max_tokens)
        elif request.frame.options and self._offer.constrains:
            # The bare name, as the backends in process ask for it. JSON would change a small model's answers.
            del body["response_format"]
            body |= self._dialect.constraint(request.frame.names)
            if enough := self.stops_after(request.frame):
                body["max_tokens"] = min(enough, request.frame.decoding.max_tokens)
        return body

    def stops_after(self, frame: Frame) -> int | None:
        """Not on vLLM, which with a reasoning parser may write other tokens before its constraint begins."""
        bare = frame.options and self._offer.constrains and not isinstance(frame, ReasonedFrame)
        return tokens_to_tell_apart(frame.names) if bare and self._server.backend == "llama-server" else None

    def _starts_in_thought(self, frame: Frame) -> bool:
        """A choice is held to its options from the first token, whatever the template opened."""
        return self._offer.opens_thought and not frame.options

    def with_marks(self, frame: Frame, content: str) -> str:
        return self._controls.stripped(OPENS + content) if self._starts_in_thought(frame) else content

    def lane_fields(self, lane: int) -> dict[str, Any]:
        """Left to choose, it hands a lane's slot to another, and the row in it is read again.

        A borrowed server's slots may be busy with its clients.
        """
        return {"id_slot": lane} if self.caches_by_slot and self._launch else {}

    def bench_fields(self) -> dict[str, Any]:
        return {"ignore_eos": True, **self._dialect.uncached()}

    def pids(self) -> list[int]:
        return self._record.pids()

    def require_alive(self) -> None:
        if self._launch.exit_code() is not None if self._launch else not is_held(self._record.lock):
            self.close()
            raise failure(f"The server of {self._name} died", self._record.output())

    def close(self) -> None:
        if self._launch:
            self._launch.close()
