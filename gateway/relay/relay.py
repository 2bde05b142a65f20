"""The life of an inference request: authenticate, inspect, assign to an arm, admit, pick, relay, settle."""

from collections.abc import Callable
from time import monotonic

from engines.protocol import Usage
from gateway.access.caller import Caller
from gateway.access.guard import Guard
from gateway.errors import ApiError
from gateway.experiments.experiments import Experiments
from gateway.fleet.backend import Backend
from gateway.fleet.fleet import Fleet
from gateway.fleet.model import Model
from gateway.http.request import Request
from gateway.observe.counts import observe
from gateway.relay.bodies import raw
from gateway.relay.call import Call
from gateway.relay.endpoints import RESPONSES, Endpoint
from gateway.relay.exchange import Exchange
from gateway.relay.forms import FormCall
from gateway.relay.stored import StoredCall, unseal
from loadtests.measures import time_per_output_token

# No other header of a client's reaches an engine: vLLM takes orders from some.
PASSED_HEADERS = frozenset({b"traceparent", b"tracestate", b"anthropic-version", b"anthropic-beta", b"openai-beta"})

Observer = Callable[[Exchange], None]


class Relay:
    silence_timeout_s: float

    def __init__(self, guard: Guard, fleet: Fleet, experiments: Experiments) -> None:
        self.on_admit: list[Observer] = []
        self.on_settle: list[Observer] = []
        self._guard, self._fleet, self._experiments = guard, fleet, experiments

    def serve(self, request: Request, endpoint: Endpoint | None) -> None:
        """`endpoint` is None for a call on a stored response. Raises ApiError for a request that is not admitted."""
        now = monotonic()
        caller = self._guard.authenticate(request.headers)
        call, model, only = self._inspect(request, endpoint, caller)
        exchange = Exchange(self, request, caller, call, model, now)
        if only:
            exchange.only = only
        else:
            self._experiments.assign(exchange)
        self._admit(exchange, now)
        model.scheduler.submit(exchange, now)  # which has a backend picked, and the exchange relay it and settle

    def _inspect(
        self, request: Request, endpoint: Endpoint | None, caller: Caller
    ) -> tuple[Call, Model, Backend | None]:
        """The call, its model, and the one backend that may take it, if it is tied to one."""
        body, request.body = request.body, b""
        if endpoint is None:
            return self._inspect_stored(request, caller)
        if endpoint.is_form:
            call: Call = FormCall(endpoint, body, request.headers.get(b"content-type", b""))
        else:
            call = Call(endpoint, body)
        model, only = self.model_for(call.model, caller), None
        if caller.cache_salt:
            call.salt(caller.cache_salt)
        if endpoint is RESPONSES and (previous := call.text("previous_response_id")):
            own_id, _, holder = unseal(previous.encode(), caller, [model])
            call.fields["previous_response_id"], only = raw(own_id.decode()), holder
        if b"x-gateway-backend" in request.headers:
            only = self._pinned(request, model)
        return call, model, only

    def _inspect_stored(self, request: Request, caller: Caller) -> tuple[Call, Model, Backend]:
        public_id = request.path.split(b"/")[3]
        own_id, model, backend = unseal(public_id, caller, self._fleet.models.values())
        path = request.path.replace(public_id, own_id) + (request.query and b"?" + request.query)
        return StoredCall(request.method, path, model.name), self.model_for(model.name, caller), backend

    def model_for(self, name: str, caller: Caller) -> Model:
        model = self._fleet.by_name.get(name)
        if model and caller.may_use(model.names):
            return model
        known = ", ".join(list(self.models_of(caller))[:20]) or "none"
        message = f"The model `{name[:256]}` does not exist, or this key may not use it. Available: {known}."
        raise ApiError(404, "model_not_found", message, "model")

    def models_of(self, caller: Caller) -> dict[str, Model]:
        """By every name that the caller may use."""
        return {
            name: model
            for model in self._fleet.models.values()
            if caller.may_use(model.names)
            for name in (model.name, *model.config.aliases)
        }

    def _pinned(self, request: Request, model: Model) -> Backend:
        self._guard.require_admin(request.headers, status=403)
        name = request.headers[b"x-gateway-backend"].decode("latin-1")
        for backend in model.backends:
            if backend.name == name:
                return backend
        raise ApiError(404, "backend_not_found", f"`{model.name}` has no backend `{name}`.")

    def _admit(self, exchange: Exchange, now: float) -> None:
        request, caller, call = exchange.request, exchange.caller, exchange.call
        if caller.tokens:
            exchange.reserved_tokens = call.prompt_tokens(exchange.prompt_bytes) + (call.max_tokens or 0)
        request.reply_headers += caller.admit(exchange.reserved_tokens, now)
        request.listener = exchange
        for observer in self.on_admit:
            observer(exchange)
        headers = request.headers
        exchange.engine_headers += b"x-request-id: %b\r\n" % request.id
        if not PASSED_HEADERS.isdisjoint(headers):
            exchange.engine_headers += b"".join(b"%b: %b\r\n" % (n, headers[n]) for n in PASSED_HEADERS if n in headers)

    def settle(self, exchange: Exchange, usage: Usage | None) -> None:
        """Every ending passes through here, once."""
        model, backend, now = exchange.model, exchange.backend, exchange.ended_at
        # Usage that spans two engines, or was earned by an earlier call, says nothing of this backend's speed.
        is_own_work = not exchange.failures and not isinstance(exchange.call, StoredCall)
        model.scheduler.finish(exchange, usage if is_own_work else None, now)
        exchange.tokens_in, exchange.tokens_out = tokens_in, tokens_out = _tokens(exchange, usage)
        exchange.caller.settle(exchange.reserved_tokens, tokens_in, tokens_out)
        counts = backend.counts if backend else model.counts
        counts.statuses[exchange.status] += 1
        counts.tokens_in += tokens_in
        counts.tokens_out += tokens_out
        if exchange.outcome == "answered":
            observe(counts.duration, now - exchange.arrived_at)
            if exchange.first_output_at:
                exchange.ttft_s = exchange.first_output_at - exchange.arrived_at
                exchange.tpot_s = time_per_output_token(exchange.first_output_at, now, tokens_out)
                observe(counts.ttft, exchange.ttft_s)
                if exchange.tpot_s:
                    observe(counts.tpot, exchange.tpot_s)
        for observer in self.on_settle:
            observer(exchange)


def _tokens(exchange: Exchange, usage: Usage | None) -> tuple[int, int]:
    """The engine's counts. Without them, an estimate, so that leaving early is no way round a token limit."""
    if isinstance(exchange.call, StoredCall):
        return 0, 0
    if usage:
        return usage.tokens_in, usage.tokens_out
    chunks = exchange.earlier_chunks + exchange.chunks
    if exchange.backend and (chunks or exchange.outcome in ("answered", "cancelled")):
        return exchange.call.prompt_tokens(exchange.prompt_bytes), chunks
    return 0, 0
